"""How large replay will grow, and where it therefore goes."""

import math
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from reverie.errors import ReverieError
from reverie.limits import machine_memory
from reverie.online.config import RunConfig
from reverie.online.replay import Row, Tables
from reverie.online.tables import DeviceRing, Files, Ring, Table, row_bytes
from reverie.runs.words import in_bytes

MEMORY_SHARE, DEVICE_SHARE = 0.5, 0.3
FILE_BYTES = 2**28


@dataclass(frozen=True)
class ReplayBudget:
    example: Row
    memory: Mapping[str, Any]
    run: RunConfig
    length: int
    """That of a sequence."""
    logged: int = 0
    """The most rows of each stream that logs fill before any step is taken."""

    @property
    def streams(self) -> int:
        return len(self.example.action)

    def rows(self, rows_per_step: int) -> int:
        """Of each stream. A reset takes a row too, so a step takes up to two."""
        filled = rows_per_step * (self.logged // 2 + self.run.steps // self.streams + 2)
        return min(math.ceil(self.run.replay_capacity / self.streams), filled) + self.length

    def size(self, part: Any, rows_per_step: int = 1) -> int:
        return self.rows(rows_per_step) * self.streams * row_bytes(part)

    @property
    def places(self) -> tuple[str, str]:
        """Where the steps go and where the model's memory does: "device", "memory" or "disk"."""
        steps, memory = self.size(self.example, 2), self.size(self.memory, 2)
        accelerator = DEVICE_SHARE * (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 0)
        if self.run.replay_place == "device" or (self.run.replay_place == "auto" and steps + memory <= accelerator):
            return "device", "device"
        allowed = 1e9 * self.run.replay_memory if self.run.replay_memory else MEMORY_SHARE * machine_memory()
        return "memory" if steps + memory <= allowed else "disk", "memory" if memory <= allowed else "disk"

    @property
    def saved(self) -> int:
        return self.size(self.example) + self.size(self.memory)

    @property
    def resident(self) -> int:
        """The bytes that it takes of main memory."""
        return sum(
            self.size(part)
            for part, place in zip((self.example, self.memory), self.places, strict=True)
            if place == "memory"
        )

    @property
    def disk(self) -> int:
        """The model's memory is there twice while a checkpoint is replaced."""
        return self.size(self.example) + (2 + (self.places[1] == "disk")) * self.size(self.memory)

    def __str__(self) -> str:
        where = {"device": "on the device", "memory": "in memory", "disk": "on disk"}[self.places[0]]
        return f"about {in_bytes(self.saved)} {where}"

    def require_disk(self, folder: Path) -> None:
        free = shutil.disk_usage(next(path for path in folder.absolute().parents if path.exists())).free
        if self.disk > free and not folder.exists():
            fitting = int(0.7 * free / self.disk * self.rows(1)) * self.streams
            raise ReverieError(
                f"Replay would grow to {self.disk / 1e9:,.1f} GB on a disk that has {free / 1e9:,.1f} GB free. "
                f"Set replay_capacity to at most {fitting}, or choose an out on another disk."
            )

    def tables(self, folder: Path) -> Tables:
        rows, (steps, memory) = self.rows(2), self.places

        def files(example: Any, folder: Path) -> Files:
            return Files(
                example,
                folder,
                max(1, min(FILE_BYTES // row_bytes(example), 64 + self.run.replay_capacity // self.streams // 4)),
            )

        def ring(example: Any, place: str) -> Table:
            return (DeviceRing if place == "device" else Ring)(example, rows + 1)

        log = files(self.example, folder)
        return Tables(
            log,
            log if steps == "disk" else ring(self.example, steps),
            files(self.memory, folder / "scratch") if memory == "disk" else ring(self.memory, memory),
            rows,
        )
