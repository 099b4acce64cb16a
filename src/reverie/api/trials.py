"""Trying a study's tasks and logs before it starts, and adding up what it will cost."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from reverie.api import logs
from reverie.api.costs import offline_seconds, online_counts
from reverie.api.matching import adapt_to_logs
from reverie.api.online import PRETRAIN_UPDATES, logs_for
from reverie.core.codecs import Codecs
from reverie.core.options import names_code
from reverie.data.config import DATA_OPTIONS, READING
from reverie.envs.config import EnvConfig
from reverie.envs.source import EnvSource, import_attribute
from reverie.envs.stream import EnvStream
from reverie.errors import ReverieError
from reverie.offline.presets import resolve_collection
from reverie.runs.config import CODE_OPTIONS
from reverie.studies.plan import Cell, blaming, resolved

SMALL = 3_000_000
"""The most parameters of a model whose seeds share a GPU."""


def tried(cell: Cell, config: Any) -> tuple[Codecs, int]:
    """Reset and step the task, and read its logs. Also returns how many steps those have."""
    presented = getattr(config, "env", EnvConfig())
    with EnvSource(cell.env, presented, cell.env_kwargs).batch(1) as envs:
        stream = EnvStream(envs, presented.image_size, seed=0)
        for _ in range(2):
            stream.tick(stream.random_actions(), len(stream))
        if cell.kind == "online":
            reading = {key: cell.options[key] for key in READING & cell.options.keys()}
            past = logs_for(stream.codecs, cell.data, reading, presented.image_size) if cell.data else None
            return stream.codecs, past.record["steps"] if past else 0
        if stream.codecs.observations.cameras:
            raise ReverieError("An offline study trains ensembles, which take no images. Use a task with vectors.")
        if not cell.data:
            options = {key: value for key, value in (cell.collect or {}).items() if key != "policy"}
            return stream.codecs, min(resolve_collection(options).recording.steps, config.data.rows or 10**18)
        data = logs.load(cell.data, config.data)
        logs.require_settled(data, "reward_fn" in cell.options, "termination_fn" in cell.options)
        adapt_to_logs(envs, cell.env, data.observation_space, data.action_space)
        return stream.codecs, data.num_steps


def cost_of(cells: Sequence[Cell]) -> tuple[dict[str, Any], set[str]]:
    """Also returns the groups of seeds whose model is small."""
    totals: Counter[str] = Counter()
    seeds, known, small = Counter(cell.group for cell in cells), dict[str, Any](), set()

    def once(key: Any, find: Callable[[], Any]) -> Any:
        return known[repr(key)] if repr(key) in known else known.setdefault(repr(key), find())

    for cell in {cell.group: cell for cell in cells}.values():
        draft = resolved(cell.kind, cell.env, cell.options)
        reading = {key: cell.options[key] for key in DATA_OPTIONS & cell.options.keys()}
        with blaming(f"{cell.task}, variant {cell.variant}"):
            require_functions(cell)
            codecs, steps = once((cell.task, getattr(draft, "env", None), reading), lambda: tried(cell, draft))  # noqa: B023
            if cell.kind == "offline" and (draft.run.transitions or 0) > steps:
                raise ReverieError(
                    f"The logs have {steps:,} steps, so {draft.run.transitions:,} transitions are too many."
                )
        defaults = {"pretrain_updates": PRETRAIN_UPDATES} if cell.kind == "online" and cell.data else {}
        config = resolved(
            cell.kind, cell.env, defaults | cell.options, codecs.observations.layout, codecs.actions.layout
        )
        if cell.kind == "online":
            counts = online_counts(config, codecs, EnvSource(cell.env, config.env).config.frames_per_step)
        else:
            fitting, training = offline_seconds(config, codecs)
            fits = once((cell.task, config.run.transitions, config.data, config.ensemble), lambda: cell) is cell  # noqa: B023
            counts = {"steps": config.run.steps, "updates": config.run.steps // config.ppo.update_steps}
            counts |= {"ensembles": fits, "core_seconds": training + fits * fitting}
        if counts.pop("parameters", 0) <= SMALL and not (codecs.observations.cameras or cell.options.get("devices")):
            small.add(cell.group)
        totals.update({name: seeds[cell.group] * value for name, value in counts.items()})
    return dict(totals), small


def require_functions(cell: Cell) -> None:
    for key, value in cell.options.items():
        is_code = key.endswith("_fn") or (key in CODE_OPTIONS and names_code(value))
        if is_code and not callable(import_attribute(str(value))):
            raise ReverieError(f"{key} cannot be {value}, which names no function. Give module:name.")
