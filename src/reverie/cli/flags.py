"""Flags made from the typed configs. Their values reach the Python calls as text, and are checked there."""

import argparse
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any, NoReturn

from reverie.core.options import Option, choices, documented_options
from reverie.errors import ReverieError


class Parser(argparse.ArgumentParser):
    """Leaves out the flags that were not given, and reports a mistake in one line."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs, argument_default=argparse.SUPPRESS, allow_abbrev=False)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # so that -1,-2 is a value too

    def error(self, message: str) -> NoReturn:
        raise ReverieError(f"{message[:1].upper()}{message[1:]}. See {self.prog} --help.")


def json_object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text).items())
    except ValueError, AttributeError:
        raise argparse.ArgumentTypeError(f"""{text} is not a JSON object such as '{{"g": 9.8}}'""") from None


def one_or_more(text: str) -> str | list[str]:
    return text.split(",") if "," in text else text


class Assignments(argparse.Action):
    """Gathers NAME=VALUE,VALUE pairs into a dictionary."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, _: str | None = None) -> None:
        if bare := [value for value in values if "=" not in value]:
            parser.error(f"'{bare[0]}' after --{self.dest} is not of the form ROLE=NAME,NAME")
        pairs = (value.split("=", 1) for value in values)
        setattr(namespace, self.dest, getattr(namespace, self.dest, {}) | {k: one_or_more(v) for k, v in pairs})


COMPOUND: dict[str, dict[str, Any]] = {
    "action_bounds": {"nargs": 2, "metavar": ("LOW", "HIGH"), "type": one_or_more},
    "action_labels": {"metavar": "NAME,NAME", "type": lambda text: text.split(",")},
    "encoding": {"metavar": "NAME"},
    "agent": {"metavar": "{dreamer,storm,MODULE:NAME}"},
    "columns": {"nargs": "+", "metavar": "ROLE=NAMES", "action": Assignments},
}


def flag_of(option: Option) -> str:
    return "--" + option.name.replace("_", "-")


def add_option(group: Any, option: Option, text: str) -> None:
    values = choices(option.kind)
    form: dict[str, Any] = {"metavar": "{" + ",".join(values) + "}" if values else "N"}
    form = {"action": argparse.BooleanOptionalAction} if option.kind is bool else COMPOUND.get(option.name, form)
    group.add_argument(flag_of(option), help=text.replace("%", "%%"), **form)


def sections(config: Any) -> Iterator[Any]:
    """The classes that declare a config's options."""
    return (section for field in fields(config) for section in field.type.__mro__[-2::-1])  # type: ignore[union-attr]


def add_section(parser: Parser, section: Any, defaults: Mapping[str, Any]) -> None:
    """An option that already has a flag is listed again, with this section's meaning and default."""
    group, taken = parser.add_argument_group(section.__doc__.rstrip(".")), {flag.dest for flag in parser._actions}
    for option in documented_options(section):
        default = defaults.get(option.name)
        text = option.help if default is None else f"{option.help} [{default}]"
        if option.name in taken:
            group._group_actions.append(argparse.Action([flag_of(option)], option.name, metavar="N", help=text))
        else:
            add_option(group, option, text)
