"""The commands and their flags."""

import argparse
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import reverie
from reverie.cli import commands
from reverie.cli.flags import Parser, add_option, add_section, flag_of, json_object, sections
from reverie.core.options import documented_options, to_options
from reverie.data.config import DataConfig
from reverie.offline import presets as offline_presets
from reverie.offline.config import JUDGING_OPTIONS, OfflineConfig
from reverie.online import presets as online_presets
from reverie.runs.config import ADJUSTABLE, CODE_OPTIONS

ENV = "A Gymnasium id, module:callable, atari/GAME, dmc/DOMAIN_TASK, gymnax/ID or brax/NAME."
DATA = "Logs: d3rlpy, D4RL, Minari, LeRobot, npz, CSV, Parquet or JSON lines, a folder of them, or an online run."
RUN = "The run's folder."
BRACKETS = "Values in brackets are the base defaults. The agent, the task's spaces and any preset change some."
SHARED: dict[str, dict[str, Any]] = {
    "--out": {"metavar": "FOLDER", "help": "A new or empty folder. By default a new one under runs/."},
    "--env-kwargs": {"type": json_object, "metavar": "JSON", "help": "Keywords for the environment."},
    "--reward-fn": {"metavar": "MODULE:NAME", "help": "Gives the reward of (observation, action, next observation)."},
    "--termination-fn": {"metavar": "MODULE:NAME", "help": "Says whether such a step ends the episode."},
    "--start-fn": {"metavar": "MODULE:NAME", "help": "Draws a first observation from a JAX key."},
    "--agent": {"metavar": "MODULE:NAME", "help": "The run's world model again, if it is your own."},
    "--config": {"metavar": "FILE", "help": "A TOML file of these options, or a run's config.json. Flags win."},
    "--wandb": {"metavar": "PROJECT", "help": "Also log to this Weights & Biases project."},
    "--report": {
        "action": argparse.BooleanOptionalAction,
        "help": "Write report.html and curve.png at the end [True].",
    },
    "--quiet": {"action": "store_true", "help": "Show no progress."},
    "--json": {"action": "store_true", "help": "Print the result as one JSON object."},
}
RULES = "--reward-fn --termination-fn --start-fn"
AUDIENCE = "--wandb --report --quiet"


def accept_online_options(parser: Parser, shown: dict[str, str]) -> None:
    """The flags of train that `parser` lacks. Its help lists only those `shown`."""
    for section in (section for kind in online_presets.CONFIGS.values() for section in sections(kind)):
        for option in documented_options(section):
            if flag_of(option) not in parser._option_string_actions:
                add_option(parser, option, shown.get(option.name, argparse.SUPPRESS))


def build_parser() -> Parser:
    parser = Parser(prog="reverie", description=reverie.__doc__)
    parser.add_argument("--version", action="version", version=version("reverie"))
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True, prog="reverie")

    def command(action: Callable[..., Any], usage: str, summary: str, shared: str, defaults: Any = None) -> Parser:
        """`defaults` is a config, whose options become flags."""
        child = subparsers.add_parser(
            action.__name__, help=summary, description=summary, usage=f"%(prog)s {usage} [options]"
        )
        child.set_defaults(action=action, parser=child)
        for flag in (*shared.split(), "--json"):
            child.add_argument(flag, **SHARED[flag])
        for section in sections(defaults) if defaults else ():
            add_section(child, section, to_options(defaults))
            child.epilog = BRACKETS
        return child

    train = command(
        commands.train,
        "ENV",
        "Learn online, in an environment.",
        f"--out --config --env-kwargs {AUDIENCE}",
        online_presets.resolve({}),
    )
    storm = online_presets.resolve({"agent": "storm"})
    for section in (type(storm.model), type(storm.learner)):
        add_section(train, section, to_options(storm))
    train.add_argument("env", metavar="ENV", nargs="?", help=ENV)
    train.add_argument("--data", nargs="+", help=f"Learn from these first. {DATA}")
    add_section(train, DataConfig, {})
    train.add_argument("--eval-env", metavar="ENV", help="Evaluate here, and not in copies of the environment.")

    offline = command(
        commands.offline,
        "DATA...",
        "Learn from logs alone.",
        f"--out --config --env-kwargs {RULES} {AUDIENCE}",
        offline_presets.resolve({}),
    )
    offline.add_argument("data", metavar="DATA", nargs="*", help=DATA)
    offline.add_argument("--shared-models", metavar="FOLDER", help="Runs that share it fit each ensemble only once.")
    accept_online_options(offline, {"agent": "Train a latent world model, as images do, with the options of train."})
    offline.add_argument("--eval-env", metavar="ENV", help="Log real returns here. They never affect the policy.")

    resume = command(commands.resume, "RUN", "Continue a run from its checkpoint.", f"--env-kwargs {RULES} {AUDIENCE}")
    resume.add_argument("run", metavar="RUN", help=RUN)
    resume.add_argument("--env", help="The environment again, if it was given as code.")
    resume.add_argument("--eval-env", metavar="ENV", help="Evaluate here.")
    resume.add_argument(
        "--data", nargs="+", help="The logs again, if the run stopped while fitting and they have moved."
    )
    # Every option is accepted, so that a change to one is refused by name.
    every = [section for kind in (OfflineConfig, *online_presets.CONFIGS.values()) for section in sections(kind)]
    for name, option in {option.name: option for section in every for option in documented_options(section)}.items():
        add_option(resume, option, option.help if name in (*ADJUSTABLE, *CODE_OPTIONS) else argparse.SUPPRESS)

    collect = command(
        commands.collect,
        "ENV --out DATA",
        "Record a dataset.",
        "--env-kwargs --agent --quiet",
        offline_presets.resolve_collection({}),
    )
    collect.add_argument("env", metavar="ENV", help=ENV)
    collect.add_argument("--out", metavar="DATA", required=True, help="A new Minari folder, or a .h5 or .npz file.")
    collect.add_argument("--policy", metavar="RUN", help="Record this run's policy, or 'random', in place of PPO.")

    summary = "Say how logs or an environment are understood, what looks wrong and what a run will need."
    inspect = command(commands.inspect, "DATA...|ENV", summary, "--env-kwargs")
    inspect.add_argument("subject", metavar="DATA|ENV", nargs="+", help=f"{DATA} Or: {ENV}")
    inspect.add_argument("--measure", action=argparse.BooleanOptionalAction, help="For ENV: time some updates [True].")
    add_section(inspect, DataConfig, {})
    accept_online_options(inspect, {"preset": "For ENV: the run to state the cost of. Every option of train is taken."})

    sweep = command(commands.sweep, "STUDY.toml", "Run tasks x variants x seeds, or finish what is missing.", "--quiet")
    sweep.add_argument("study", metavar="STUDY.toml", help="The study's file.")
    sweep.add_argument("--out", metavar="FOLDER", help="The study's folder. By default runs/ and the file's name.")
    sweep.add_argument("--dry-run", action="store_true", help="Check the study, try its tasks and state its cost.")
    sweep.add_argument("--workers", metavar="N", help="Runs at once. By default one for each GPU, or else each core.")
    sweep.add_argument("--cores", metavar="N", help="Cores for each run. By default an equal share, and at least one.")
    sweep.add_argument("--together", metavar="N", help="Seeds that train as one. By default 10 small ones on a GPU.")
    sweep.add_argument("--slurm", action="store_true", help="Submit the runs as Slurm jobs, and wait for them.")

    report = command(commands.report, "RUN...", "Write one HTML page about runs or a study.", RULES)
    report.add_argument("runs", metavar="RUN", nargs="+", help="A run, a study, or several runs to compare.")
    report.add_argument(
        "--out", metavar="FILE", help="By default report.html in the run or study, or here for several."
    )

    export = command(commands.export, "RUN --out FILE", "Write a policy as ONNX, which runs without JAX.", "--agent")
    export.add_argument("run", metavar="RUN", help="The run's folder, or its policy.npz.")
    export.add_argument("--out", metavar="FILE", required=True, help="A new .onnx file.")
    export.add_argument("--batch-size", metavar="N", help="Episodes that it plays at once (1).")

    summary = "Score a run's policy in an environment, or judge it from logs."
    evaluate = command(commands.evaluate, "RUN", summary, "--env-kwargs --agent --reward-fn --termination-fn")
    evaluate.add_argument("policy", metavar="RUN", help="The run's folder, or its policy.npz.")
    evaluate.add_argument("--env", help=f"{ENV} By default the one it was trained in.")
    evaluate.add_argument("--episodes", metavar="N", help="Episodes to play (20).")
    evaluate.add_argument("--seed", metavar="N", help="Episode i is reset with this plus i (0).")
    evaluate.add_argument("--video", metavar="FILE", help="Record the first episode as a new .gif, .webp or .png.")
    evaluate.add_argument("--workers", metavar="N", help="Processes that step the episodes (0).")
    evaluate.add_argument("--greedy", action="store_true", help="Take the likeliest action in place of a sample.")
    evaluate.add_argument("--data", nargs="+", help=f"Give a verdict from these, with no environment. {DATA}")
    add_section(evaluate, DataConfig, {})
    for option in (option for section in sections(OfflineConfig) for option in documented_options(section)):
        if option.name in JUDGING_OPTIONS:
            add_option(evaluate, option, f"With data: {option.help[0].lower()}{option.help[1:]}")

    probe = command(
        commands.probe, "RUN", "Tell an offline run's models apart by its policy's memory.", f"--env-kwargs {RULES}"
    )
    probe.add_argument("run", metavar="RUN", help=RUN)
    probe.add_argument("--env", help="The real environment, as one more source.")
    probe.add_argument("--rollouts", metavar="N", help="Episodes in each source (10).")
    probe.add_argument("--steps", metavar="N", help="The most steps of each (200).")
    probe.add_argument("--seed", metavar="N", help="Seeds the episodes and the classifier (0).")
    return parser
