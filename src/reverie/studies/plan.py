"""A study's file, and the runs that it asks for."""

import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from reverie.core.options import Count, Seed, checked_fields, checked_options, names_code, suggestion
from reverie.data.config import READING, DataConfig
from reverie.envs.source import suite_of
from reverie.errors import ReverieError
from reverie.limits import require_at_most
from reverie.offline import presets as offline_presets
from reverie.offline.config import CollectConfig, OfflineConfig
from reverie.offline.rules import NAMES
from reverie.online import presets as online_presets
from reverie.runs.config import CODE_OPTIONS
from reverie.storage import read_toml

MOST_RUNS = 100_000
Options = dict[str, Any]
Grid = dict[str, Annotated[list[Any], msgspec.Meta(min_length=1)]]
Seeds = Annotated[int, msgspec.Meta(ge=1, le=MOST_RUNS)] | Annotated[list[Seed], msgspec.Meta(min_length=1)]


class Table(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """A table of the file, in which a misspelled key is a mistake."""


class Task(Table):
    env: str
    """Where runs are scored and, online, trained."""
    name: str = ""
    env_kwargs: Options = {}
    seeds: Seeds | None = None
    """In place of the study's."""
    seed_kwarg: str | None = None
    """A keyword of the environment that is given each run's seed, so that a seed draws a task too."""
    options: Options = {}
    grid: Grid = {}
    data: list[str] | str | None = None
    """Offline: its logs, relative to the file. Otherwise they are recorded with the options in `collect`."""
    collect: Options = {}
    range: tuple[float, float] | None = None
    """The returns that are normalised to 0 and 1."""

    @property
    def files(self) -> list[str] | None:
        return [self.data] if isinstance(self.data, str) else self.data


class Scoring(Table):
    episodes: Count = 20
    seed: Seed = 10_000
    greedy: bool = False


class Plan(Table):
    tasks: Annotated[list[str | Task], msgspec.Meta(min_length=1)]
    title: str = ""
    kind: Literal["online", "offline"] = "online"
    seeds: Seeds = 5
    options: Options = {}
    variants: dict[str, Options] = {}
    grid: Grid = {}
    baseline: str | dict[str, str] | None = None
    """The variant that all others are compared with, or one for each. By default the first."""
    scoring: Scoring = msgspec.field(default_factory=Scoring)
    collect: Options = {}
    probe: bool = False
    published: Literal["atari100k", "dmc-proprio", "dmc-vision"] | None = None
    slurm: Options = {}


class Cell(msgspec.Struct):
    """One run, with all that decides its result."""

    task: str
    variant: str
    setting: Options
    """Its values of the grid."""
    seed: int
    kind: str
    env: str
    env_kwargs: Options
    options: Options
    data: list[str] | None
    collect: Options | None
    scoring: Scoring
    probe: bool
    data_digest: int | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """Logs count by their content, so that they may move but not change."""
        return {key: value for key, value in msgspec.json.decode(msgspec.json.encode(self)).items() if key != "data"}

    @property
    def group(self) -> str:
        """What it shares with the other seeds of its setting."""
        return self.name.rpartition("/")[0]

    @property
    def name(self) -> str:
        """Its folder, among the study's runs."""
        parts = [
            self.task,
            self.variant,
            *(f"{key}={value}" for key, value in self.setting.items()),
            f"seed={self.seed}",
        ]
        return "/".join(map(file_name, parts))


def file_name(text: str) -> str:
    return re.sub(r"[^\w.=+-]+", "-", text).lstrip(".")[:100] or "-"


def read_plan(path: Path) -> Plan:
    """With every task as a table that has a name, and at least one variant."""
    if not path.is_file():
        raise ReverieError(f"{path} is not a file. Give a study's TOML file.")
    try:
        plan = msgspec.convert(read_toml(path), Plan)
    except msgspec.ValidationError as error:
        unknown = re.search(r"unknown field `(.*?)`", str(error))
        keys = {key for table in (Plan, Task, Scoring) for key in table.__struct_fields__}
        hint = suggestion(unknown[1], keys, "Options of the runs go under [options].") if unknown else "Correct it."
        raise ReverieError(f"{path}: {str(error).replace('$.', '').replace('`', chr(39))}. {hint}") from None
    plan.title, plan.variants = plan.title or path.stem, plan.variants or {"default": {}}
    plan.tasks = [Task(env=task) if isinstance(task, str) else task for task in plan.tasks]
    for task in tasks_of(plan):
        task.name = task.name or task.env
        task.data = [str((path.parent / Path(file).expanduser()).resolve()) for file in task.files or ()] or None
    return plan


def tasks_of(plan: Plan) -> list[Task]:
    return [task for task in plan.tasks if isinstance(task, Task)]


def baselines_of(plan: Plan) -> dict[str, str]:
    given = plan.baseline or next(iter(plan.variants))
    pairs = given if isinstance(given, dict) else dict.fromkeys(plan.variants, given)
    for name in {*pairs, *pairs.values()} - plan.variants.keys():
        raise ReverieError(f"baseline: there is no variant '{name}'. {suggestion(name, plan.variants, 'Name one.')}")
    return {variant: baseline for variant, baseline in pairs.items() if variant != baseline}


def cells_of(plan: Plan) -> list[Cell]:
    """Neighbours differ in their seed, so that offline runs which start together do not wait for one ensemble."""
    baselines_of(plan)
    for name, count in Counter(file_name(task.name).casefold() for task in tasks_of(plan)).most_common(1):
        if count > 1:
            raise ReverieError(f"tasks: {count} of them would share the folder {name}. Give each a name.")
    cells: list[Cell] = []
    for index, task in enumerate(tasks_of(plan)):
        collect = checked_logs(plan, task, f"tasks[{index}]")
        digest = digest_of(task.data) if task.data else None
        seeds = task.seeds or plan.seeds
        for variant, setting, options in checked_settings(plan, task, f"tasks[{index}]"):
            for seed in range(seeds) if isinstance(seeds, int) else seeds:
                cell = Cell(
                    task=task.name,
                    variant=variant,
                    setting=setting,
                    seed=seed,
                    kind=plan.kind,
                    env=task.env,
                    env_kwargs=task.env_kwargs | ({task.seed_kwarg: seed} if task.seed_kwarg else {}),
                    options=options,
                    data=task.files,
                    collect=collect,
                    scoring=plan.scoring,
                    probe=plan.probe,
                    data_digest=digest,
                )
                cells.append(cell)
            require_at_most(len(cells), MOST_RUNS, "runs", "The study")
    for name, count in Counter(cell.name.casefold() for cell in cells).most_common(1):
        if count > 1:
            raise ReverieError(f"{count} runs would share the folder {name}. List no seed, variant or value twice.")
    return cells


def digest_of(paths: Sequence[str]) -> int:
    total = 0
    for path in map(Path, paths):
        for file in filter(Path.is_file, sorted(path.rglob("*")) or [path]):
            with file.open("rb") as content:
                while block := content.read(2**24):
                    total = zlib.crc32(block, total)
    return total


def checked_logs(plan: Plan, task: Task, place: str) -> Options | None:
    """How the task's logs are recorded, if they are."""
    if task.range and task.range[0] == task.range[1]:
        raise ReverieError(f"{place}.range: its ends are equal. Give a low and a high return.")
    if plan.kind == "online" and (task.collect or plan.collect or plan.probe):
        raise ReverieError('collect and probe are for offline studies. Add kind = "offline", or leave them out.')
    if task.seed_kwarg and (task.data or plan.kind == "offline"):
        raise ReverieError(
            f"{place}.seed_kwarg: all seeds share a task's logs, so they need one environment. Remove it."
        )
    for file in task.data or ():
        if not Path(file).exists():
            raise ReverieError(f"{place}.data: {file} does not exist. Give a path from the study's folder.")
    if plan.kind == "online" or task.data:
        return None
    for table, options in (("collect", plan.collect), (f"{place}.collect", task.collect)):
        if options.get("policy", "random") != "random":
            raise ReverieError(
                f'{table}.policy: only "random" is taken. Record other logs first, and give them as data.'
            )
        for key in options.keys() - {"policy"}:
            with blaming(f"{table}.{key}"):
                checked_options(CollectConfig, {key: options[key]})
    with blaming(f"{place}.collect"):
        offline_presets.resolve_collection({k: v for k, v in (plan.collect | task.collect).items() if k != "policy"})
    return plan.collect | task.collect


def checked_settings(plan: Plan, task: Task, place: str) -> Iterator[tuple[str, Options, Options]]:
    """Each variant and point of the grid, with its options. Later tables win: the study's, task's, variant's, grid."""
    grid = plan.grid | task.grid
    for values, (variant, own) in product(product(*grid.values()), plan.variants.items()):
        setting = dict(zip(grid, values, strict=True))
        tables = {"options": plan.options, f"{place}.options": task.options, f"variants.{variant}": own}
        tables |= {"grid": {k: v for k, v in setting.items() if k not in task.grid}}
        tables |= {f"{place}.grid": {key: setting[key] for key in task.grid}}
        homes = {key: table for table, options in tables.items() for key in options}
        options = {key: tables[table][key] for key, table in homes.items()}
        for key, table in sorted(homes.items(), key=lambda home: home[0] != "agent"):
            with blaming(f"{table}.{key}"):
                if key == "seed":
                    raise ReverieError("Seeds are listed once, in seeds. Remove it.")
                if plan.kind == "online" and not task.data and key in (*READING, "pretrain_updates"):
                    raise ReverieError("This is for logs. Give the task its data, or remove it.")
                if plan.kind == "offline" and key == "agent":
                    raise ReverieError("An offline study trains ensembles. Train latent models with reverie offline.")
                checked_run_options(plan.kind, {key: options[key]}, options.get("agent"))
        with blaming(f"{task.name}, variant {variant}"):
            resolved(plan.kind, task.env, options)
        yield variant, setting, options


def checked_run_options(kind: str, options: Mapping[str, Any], agent: Any) -> Options:
    """Without those that name code."""
    plain = {key: value for key, value in options.items() if not (kind == "offline" and key in NAMES)}
    plain = {key: "custom" if key in CODE_OPTIONS and names_code(value) else value for key, value in plain.items()}
    if kind == "offline":
        return checked_options(OfflineConfig, plain)
    checked_fields(fields(DataConfig), {key: plain.pop(key) for key in READING & plain.keys()})
    return online_presets.checked_for("custom" if names_code(agent) else agent or "dreamer", plain)


def resolved(kind: str, env: str, options: Mapping[str, Any], *layouts: Any) -> Any:
    """A run's config, as far as it is known before its data is."""
    given = checked_run_options(kind, options, options.get("agent"))
    if kind == "offline":
        return offline_presets.resolve(given, offline_presets.laptop_options(*layouts) if layouts else None)
    online_presets.require_applicable(given, suite_of(env))
    return online_presets.resolve(given, suite_of(env), *layouts)


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """Puts the place in the file before a mistake that is found there."""
    try:
        yield
    except ReverieError as error:
        raise ReverieError(f"{place}: {error}") from None
