"""Naming the extra that a missing library comes with."""

import importlib.util

from reverie.errors import ReverieError


def require_extra(module: str, extra: str, *then: str) -> None:
    """`then` are further commands that its installation needs."""
    if importlib.util.find_spec(module) is None:
        commands = " && ".join([f"pip install '.[{extra}]'", *then])
        raise ReverieError(
            f"This needs {module}, which comes with the extra '{extra}'. "
            f"In Reverie's folder, run: {commands} (if make set it up, use .venv/bin/pip)"
        )
