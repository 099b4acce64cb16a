"""What Reverie refuses to read, because it is too large or leads outside the folder that it was given."""

import os
from pathlib import Path

import psutil

from reverie.errors import ReverieError

MOST_COLUMNS = 20_000
DEEPEST = 64
"""Levels of dictionaries and tuples."""
MOST_ENTRIES = 2**28
"""Numbers in one observation or action."""
LONGEST_LINE = 2**24
LARGEST_TEXT = 64 * 10**9
LARGEST_JSON = 2**28

CONTROL_GROUPS = Path("/sys/fs/cgroup")


def machine_memory() -> int:
    """The bytes that this process may use. A container or a cluster job has fewer than its machine."""
    membership = Path("/proc/self/cgroup")
    files = []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        for folder in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            files.append(
                CONTROL_GROUPS / controllers / folder / ("memory.limit_in_bytes" if controllers else "memory.max")
            )
    texts = [file.read_text().strip() for file in files if file.exists()]
    return min([psutil.virtual_memory().total, *(int(text) for text in texts if text.isdecimal())])


def require_memory(size: float, what: object) -> None:
    if size > 10**8 and size > (memory := machine_memory()):
        raise ReverieError(
            f"{what} holds {size / 1e9:,.1f} GB, more than this machine's {memory / 1e9:,.1f} GB of memory. "
            "Use a part of it, or a larger machine."
        )


def require_at_most(found: int, limit: int, unit: str, what: object) -> None:
    if found > limit:
        raise ReverieError(f"{what} has more than {limit:,} {unit}, which is Reverie's limit. Give it fewer.")


def require_shallow(depth: int, what: object) -> None:
    require_at_most(depth, DEEPEST, "levels of nesting", what)


def require_contained(folder: Path) -> None:
    """Whoever made a folder must not get to choose which of this machine's files are read or written."""
    for path in folder.rglob("*"):
        if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(folder.resolve()):
            raise ReverieError(
                f"{path} is a link out of {folder}, and such links are never followed. "
                "If you trust it, make a copy that holds the files themselves, as with: cp -rL"
            )
        if not (path.is_symlink() or path.is_file() or path.is_dir()) and path.exists():
            raise ReverieError(f"{path} is a pipe, a socket or a device, not a file. Remove it.")
