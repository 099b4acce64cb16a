"""The commands and their flags."""

import argparse
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import reverie
from reverie.cli import commands
from reverie.cli.flags import Parser, add_option, add_section, json_object, sections
from reverie.core.options import documented_options, to_options
from reverie.data.config import DataConfig
from reverie.offline import presets as offline_presets
from reverie.offline.config import OfflineConfig
from reverie.online import presets as online_presets
from reverie.runs.config import ADJUSTABLE

ENV = "A Gymnasium id, module:callable, atari/GAME, dmc/DOMAIN_TASK, gymnax/ID or brax/NAME."
DATA = "Logs: d3rlpy, D4RL, Minari, npz, CSV or Parquet, or a folder of them."
RUN = "The run's folder."
BRACKETS = "Values in brackets are the base defaults. The agent, the task's spaces and any preset change some."
SHARED: dict[str, dict[str, Any]] = {
    "--out": {"metavar": "FOLDER", "help": "A new or empty folder. By default a new one under runs/."},
    "--env-kwargs": {"type": json_object, "metavar": "JSON", "help": "Keywords for the environment."},
    "--reward-fn": {"metavar": "MODULE:NAME", "help": "Gives the reward of (observation, action, next observation)."},
    "--termination-fn": {"metavar": "MODULE:NAME", "help": "Says whether such a step ends the episode."},
    "--start-fn": {"metavar": "MODULE:NAME", "help": "Draws a first observation from a JAX key."},
    "--agent": {"metavar": "MODULE:NAME", "help": "The run's world model again, if it is your own."},
    "--quiet": {"action": "store_true", "help": "Show no progress."},
    "--json": {"action": "store_true", "help": "Print the result as one JSON object."},
}
RULES = "--reward-fn --termination-fn --start-fn"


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
        "--out --env-kwargs --quiet",
        online_presets.resolve({}),
    )
    storm = online_presets.resolve({"agent": "storm"})
    for section in (type(storm.model), type(storm.learner)):
        add_section(train, section, to_options(storm))
    train.add_argument("env", metavar="ENV", help=ENV)
    train.add_argument("--eval-env", metavar="ENV", help="Evaluate here, and not in copies of the environment.")

    offline = command(
        commands.offline,
        "DATA...",
        "Learn from logs alone.",
        f"--out --env-kwargs {RULES} --quiet",
        offline_presets.resolve({}),
    )
    offline.add_argument("data", metavar="DATA", nargs="+", help=DATA)
    offline.add_argument("--eval-env", metavar="ENV", help="Log real returns here. They never affect the policy.")

    resume = command(commands.resume, "RUN", "Continue a run from its checkpoint.", f"--env-kwargs {RULES} --quiet")
    resume.add_argument("run", metavar="RUN", help=RUN)
    resume.add_argument("--env", help="The environment again, if it was given as code.")
    resume.add_argument("--eval-env", metavar="ENV", help="Evaluate here.")
    resume.add_argument(
        "--data", nargs="+", help="The logs again, if the run stopped while fitting and they have moved."
    )
    # Every option is accepted, so that a change to one is refused by name.
    every = [section for kind in (OfflineConfig, *online_presets.CONFIGS.values()) for section in sections(kind)]
    for name, option in {option.name: option for section in every for option in documented_options(section)}.items():
        add_option(
            resume, option, option.help if name in (*ADJUSTABLE, "agent", "alpha_schedule") else argparse.SUPPRESS
        )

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

    inspect = command(commands.inspect, "DATA...", "Say how logs are understood.", "")
    inspect.add_argument("data", metavar="DATA", nargs="+", help=DATA)
    add_section(inspect, DataConfig, {})

    evaluate = command(commands.evaluate, "RUN", "Score a run's policy.", "--env-kwargs --agent")
    evaluate.add_argument("policy", metavar="RUN", help="The run's folder, or its policy.npz.")
    evaluate.add_argument("--env", help=f"{ENV} By default the one it was trained in.")
    evaluate.add_argument("--episodes", metavar="N", help="Episodes to play (20).")
    evaluate.add_argument("--seed", metavar="N", help="Episode i is reset with this plus i (0).")
    evaluate.add_argument("--greedy", action="store_true", help="Take the likeliest action in place of a sample.")

    probe = command(
        commands.probe, "RUN", "Tell an offline run's models apart by its policy's memory.", f"--env-kwargs {RULES}"
    )
    probe.add_argument("run", metavar="RUN", help=RUN)
    probe.add_argument("--env", help="The real environment, as one more source.")
    probe.add_argument("--rollouts", metavar="N", help="Episodes in each source (10).")
    probe.add_argument("--steps", metavar="N", help="The most steps of each (200).")
    probe.add_argument("--seed", metavar="N", help="Seeds the episodes and the classifier (0).")
    return parser
