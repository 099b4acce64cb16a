"""Flat, validated options over a config made of dataclass sections.

Python keywords, command-line flags and stored configs are all the same flat mapping, checked in one place.
"""

import ast
import difflib
import inspect
import math
from annotationlib import Format
from collections.abc import Collection, Iterable, Mapping
from dataclasses import Field, asdict, fields
from functools import cache, partial
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import msgspec

from reverie.errors import ReverieError

signature = partial(inspect.signature, annotation_format=Format.STRING)
"""For a user's function, whose annotations may name what only a type checker imports."""

Count = Annotated[int, msgspec.Meta(ge=1)]
Natural = Annotated[int, msgspec.Meta(ge=0)]
Seed = Annotated[int, msgspec.Meta(ge=0, le=2**32 - 1)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Weight = Annotated[float, msgspec.Meta(ge=0)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
Bounds = tuple[float | list[float], float | list[float]]


class Option(NamedTuple):
    name: str
    kind: Any
    help: str


@cache
def documented_options(section: Any) -> list[Option]:
    """The fields that a dataclass documents itself, each with the docstring below it."""
    body = ast.parse(inspect.getsource(section)).body[0].body  # type: ignore[attr-defined]
    docs = {
        ast.unparse(field.target): ast.literal_eval(doc.value)
        for field, doc in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(doc, ast.Expr)
    }
    return [
        Option(field.name, field.type, " ".join(docs[field.name].split()))
        for field in fields(section)
        if field.name in docs
    ]


def choices(kind: Any) -> tuple[Any, ...]:
    """The values that a `Literal`, optional or not, allows. Empty for other types."""
    if get_origin(kind) is Literal:
        return get_args(kind)
    return tuple(value for part in get_args(kind) if get_origin(part) is Literal for value in get_args(part))


def suggestion(name: str, known: Iterable[str], otherwise: str) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f"Did you mean {close[0]}?" if close else otherwise


def without_arrays(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: without_arrays(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [without_arrays(part) for part in value]
    return value.tolist() if hasattr(value, "tolist") else value


def checked(name: str, value: Any, kind: Any) -> Any:
    """`value` as the type `kind`. Text is parsed, so flags need no conversion of their own."""
    plain = without_arrays(value)
    try:
        result = msgspec.convert(plain, kind, strict=False)
    except msgspec.ValidationError as error:
        remedy = f"Choose from {', '.join(map(str, choices(kind)))}" if choices(kind) else str(error).replace("`", "")
        raise ReverieError(f"The option {name} cannot be {value!r}. {remedy}.") from None
    if isinstance(result, float) and not math.isfinite(result):
        raise ReverieError(f"The option {name} cannot be {value!r}. Give a finite number.")
    return result


def option_names(config: Any) -> set[str]:
    return {field.name for section in fields(config) for field in fields(section.type)}  # type: ignore[arg-type]


def checked_options(config: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Validate flat `options` against the sections of the class `config`."""
    return checked_fields([field for section in fields(config) for field in fields(section.type)], options)  # type: ignore[arg-type]


def checked_fields(declared: Iterable[Field], options: Mapping[str, Any]) -> dict[str, Any]:
    kinds = {field.name: field.type for field in declared}
    for name in options.keys() - kinds.keys():
        raise ReverieError(f"There is no option {name}. {suggestion(name, kinds, 'See --help for the list.')}")
    return {name: checked(name, value, kinds[name]) for name, value in options.items()}


def from_options[Config](config: type[Config], options: Mapping[str, Any]) -> Config:
    """Build `config`, giving each option to the section that declares it."""
    values = checked_options(config, options)

    def build(section: Any) -> Any:
        return section(**{field.name: values[field.name] for field in fields(section) if field.name in values})

    return config(**{section.name: build(section.type) for section in fields(config)})  # type: ignore[arg-type]


def to_options(config: Any) -> dict[str, Any]:
    return {name: value for section in asdict(config).values() for name, value in section.items()}


def names_code(value: Any) -> bool:
    """Whether it is module:name."""
    return isinstance(value, str) and ":" in value


def differences(used: Any, published: Mapping[str, Any], ignored: Collection[str]) -> dict[str, dict[str, Any]]:
    """The options in which the config `used` differs from a preset's, with both values."""
    return {
        name: {"used": value, "preset": published[name]}
        for name, value in to_options(used).items()
        if value != published[name] and name not in ignored
    }
