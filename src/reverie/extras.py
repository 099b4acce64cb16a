"""Naming the extra that a missing library comes with."""

import importlib.util

from reverie.errors import ReverieError


def require_extra(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        also = " && pip install --no-deps dm-control" * (extra == "dmc")
        raise ReverieError(
            f"This needs {module}, which comes with the extra '{extra}'. "
            f"In Reverie's folder, run: pip install '.[{extra}]'{also} (if make set it up, use .venv/bin/pip)"
        )
