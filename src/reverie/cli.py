"""The command line: flags made from the typed configs, passed as they are to the Python calls."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import fields
from importlib.metadata import version
from typing import Any, NoReturn

import reverie
from reverie.core.options import Option, choices, documented_options, suggestion, to_options
from reverie.errors import ReverieError
from reverie.online.config import ADJUSTABLE, TrainConfig
from reverie.online.presets import resolve

ENV_HELP = "A Gymnasium id, module:callable, atari/GAME or dmc/DOMAIN_TASK."
RUN_HELP = "The run's folder."


class Parser(argparse.ArgumentParser):
    """Leaves out the flags that were not given, and reports a mistake in one line."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs, argument_default=argparse.SUPPRESS, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise ReverieError(f"{message[:1].upper()}{message[1:]}. See {self.prog} --help.")


def json_object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text).items())
    except (ValueError, AttributeError):
        raise argparse.ArgumentTypeError(f"""{text} is not a JSON object such as '{{"g": 9.8}}'""") from None


def add_option(group: Any, option: Option, text: str) -> None:
    flag = "--" + option.name.replace("_", "-")
    if option.kind is bool:
        group.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
    else:
        values = choices(option.kind)
        group.add_argument(flag, metavar="{" + ",".join(values) + "}" if values else "N", help=text)


def add_command(commands: Any, name: str, action: Callable[..., Any], summary: str, usage: str) -> Parser:
    parser = commands.add_parser(name, help=summary, description=summary, usage=f"%(prog)s {usage} [options]")
    parser.set_defaults(action=action, parser=parser)
    parser.add_argument("--env-kwargs", type=json_object, metavar="JSON", help="Keywords for the environment.")
    parser.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
    return parser


def build_parser() -> Parser:
    parser = Parser(prog="reverie", description=reverie.__doc__)
    parser.add_argument("--version", action="version", version=version("reverie"))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True, prog="reverie")

    training = add_command(commands, "train", train, "Learn online, in an environment.", "ENV")
    training.epilog = "Values in brackets are the base defaults. The task's spaces, --size and --preset change some."
    training.add_argument("env", metavar="ENV", help=ENV_HELP)
    training.add_argument("--out", metavar="FOLDER", help="A new or empty folder. By default a new one under runs/.")

    resuming = add_command(commands, "resume", resume, "Continue a run from its checkpoint.", "RUN")
    resuming.add_argument("run", metavar="RUN", help=RUN_HELP)
    resuming.add_argument("--env", help="The environment again, if it was given as code.")

    for command in (training, resuming):
        command.add_argument("--eval-env", metavar="ENV", help="Evaluate here, and not in copies of the environment.")
        command.add_argument("--quiet", action="store_true", help="Show no progress.")
    defaults = to_options(resolve({}))
    for section in fields(TrainConfig):
        group = training.add_argument_group(str(section.type.__doc__).rstrip(".").lower())
        for option in documented_options(section.type):
            default = defaults[option.name]
            add_option(group, option, option.help if default is None else f"{option.help} [{default}]")
            # The other options are accepted too, so that a change to one is refused by name.
            shown = option.name in (*ADJUSTABLE, "alpha_schedule")
            add_option(resuming, option, option.help if shown else argparse.SUPPRESS)

    scoring = add_command(commands, "evaluate", evaluate, "Score a run's policy.", "RUN")
    scoring.add_argument("policy", metavar="RUN", help="The run's folder, or its policy.npz.")
    scoring.add_argument("--env", help=f"{ENV_HELP} By default the one it was trained in.")
    scoring.add_argument("--episodes", metavar="N", help="Episodes to play (20).")
    scoring.add_argument("--seed", metavar="N", help="Episode i is reset with this plus i (0).")
    scoring.add_argument("--greedy", action="store_true", help="Take the likeliest action in place of a sample.")
    return parser


def summarised(run: "reverie.Run") -> tuple[dict[str, Any], str]:
    summary = run.summary()
    score = f", evaluation return {summary['eval_return']:.5g}" if summary["eval_step"] == summary["steps"] else ""
    return summary, "{run}: {steps:,} steps and {updates:,} updates in {seconds:,.0f} s".format(**summary) + score


def train(**arguments: Any) -> tuple[dict[str, Any], str]:
    return summarised(reverie.train(**arguments))


def resume(**arguments: Any) -> tuple[dict[str, Any], str]:
    return summarised(reverie.resume(**arguments))


def evaluate(**arguments: Any) -> tuple[dict[str, Any], str]:
    result = reverie.evaluate(**arguments)
    returns = result.returns.tolist()
    summary = {"mean_return": result.mean, "std_return": result.std, "episodes": len(returns), "returns": returns}
    spread = f"standard deviation {result.std:.5g}, from {min(returns):.5g} to {max(returns):.5g}"
    text = f"Mean return {result.mean:.5g} over {len(returns)} episodes ({spread})"
    text += f"; {result.unfinished} did not end and were cut" if result.unfinished else ""
    return {**summary, "lengths": result.lengths.tolist(), "unfinished": result.unfinished}, text


def main(argv: Sequence[str] | None = None) -> int:
    try:
        namespace, unknown = build_parser().parse_known_args(argv)
        arguments = vars(namespace)
        action, parser, as_json = arguments.pop("action"), arguments.pop("parser"), arguments.pop("json", False)
        if unknown:
            flags = (flag for known in parser._actions for flag in known.option_strings)
            hint = suggestion(unknown[0], flags, f"See {parser.prog} --help.")
            raise ReverieError(f"{parser.prog} does not take {unknown[0]}. {hint}")
        with redirect_stdout(sys.stderr):  # whatever an environment prints is not the result
            summary, text = action(**arguments)
    except ReverieError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Interrupted.", file=sys.stderr)
        return 130
    print(json.dumps(summary) if as_json else text)
    return 0
