"""Keeping compiled programs between runs."""

import os
from contextlib import suppress
from pathlib import Path

import jax

CACHE_BYTES = 2 * 10**9


def use_compilation_cache() -> None:
    """In the user's own cache folder, unless JAX has been given one or told to use none."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        with suppress(OSError, RuntimeError):  # there may be no home to write to
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "reverie")
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
            trim(folder)


def trim(folder: Path) -> None:
    """Delete the oldest entries beyond the limit. JAX's own limit stops all caching once a kill has cut a write."""
    total = 0
    for status, path in sorted(
        ((path.stat(), path) for path in folder.glob("*-cache")), key=lambda pair: -pair[0].st_mtime
    ):
        if (total := total + status.st_size) > CACHE_BYTES or not status.st_size:
            path.unlink()
