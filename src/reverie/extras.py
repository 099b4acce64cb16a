"""Naming the extra that a missing library comes with."""

import importlib.util

from reverie.errors import ReverieError


def require_extra(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ReverieError(
            f"This needs {module}, which comes with the extra '{extra}'. "
            f"In Reverie's folder, run: pip install '.[{extra}]' (or, if make set it up: make extras)"
        )
