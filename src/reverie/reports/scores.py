"""The scores of many runs, arranged by problem and by method."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from reverie.errors import ReverieError
from reverie.reports.run import Rows, series
from reverie.runs.config import ADJUSTABLE
from reverie.runs.folder import RunFolder
from reverie.runs.metrics import read_metrics
from reverie.runs.words import last_line
from reverie.studies import published, statistics
from reverie.studies.folder import Study
from reverie.studies.plan import baselines_of, tasks_of

SIZES = ("transitions", "rows")
"""Options that change the problem, whereas all others change the method."""
CURVES = {
    "eval/return": "evaluation return",
    "episode/return": "training return",
    "imagined/episode_return": "return in the models",
}


class Problem(NamedTuple):
    task: str
    size: int | None = None

    def __str__(self) -> str:
        return self.task if self.size is None else f"{self.task}, {self.size:,} steps"


class Entry(NamedTuple):
    problem: Problem
    env: str
    method: str
    seed: int
    result: Mapping[str, Any]
    """At least its "score"."""
    curves: dict[str, tuple[np.ndarray, np.ndarray]]
    stack: str
    """Its precision and versions."""


def entry_of(
    problem: Problem, env: str, method: str, stored: Mapping[str, Any], rows: Rows, result: Mapping[str, Any]
) -> Entry:
    versions, options = stored["versions"], stored["options"]
    stack = f"{options.get('precision', 'float32')}, Reverie {versions.get('reverie')} and JAX {versions.get('jax')}"
    return Entry(problem, env, method, options["seed"], result, {name: series(rows, name) for name in CURVES}, stack)


def size_key(options: Mapping[str, Any]) -> str | None:
    return next((key for key in SIZES if options.get(key)), None)


def size_in(options: Mapping[str, Any]) -> int | None:
    return int(float(options[key])) if (key := size_key(options)) else None


def labelled(variant: str, setting: Mapping[str, Any]) -> str:
    parts = [f"{key} {value}" for key, value in setting.items() if key != size_key(setting)]
    return ", ".join(parts if parts and variant == "default" else [variant, *parts])


@dataclass(frozen=True)
class Scoreboard:
    title: str
    entries: Sequence[Entry]
    protocol: str
    """What a score is."""
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    pairs: Mapping[str, str] = field(default_factory=dict)
    """Each method's baseline. By default it is the first method."""
    published: str | None = None
    missing: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of_study(cls, study: Study) -> Scoreboard:
        plan, entries, baselines = study.plan, [], baselines_of(study.plan)
        for cell, result in study.results:
            folder, problem = RunFolder(study.folder.run(cell)), Problem(cell.task, size_in(cell.setting))
            method = labelled(cell.variant, cell.setting)
            entries.append(entry_of(problem, cell.env, method, folder.read_config(), read_metrics(folder), result))
        pairs = {
            labelled(c.variant, c.setting): labelled(baselines[c.variant], c.setting)
            for c in study.cells
            if c.variant in baselines
        }
        protocol = f"the mean return of its final policy over {plan.scoring.episodes} episodes"
        protocol += f" of the real environment, with {'greedy' if plan.scoring.greedy else 'sampled'} actions"
        missing = {cell.name: "not run yet" for cell in study.cells if not study.folder.result(cell).exists()}
        missing |= {name: last_line(reason) for name, reason in study.failures.items()}
        ranges = {task.name: task.range for task in tasks_of(plan) if task.range}
        return cls(plan.title, entries, protocol, ranges, pairs, plan.published, missing)

    @classmethod
    def of_runs(cls, folders: Sequence[RunFolder]) -> Scoreboard:
        """Runs on one problem are told apart by the options in which they differ."""
        runs, missing = [], {}
        for folder in folders:
            stored, rows = folder.read_config(), read_metrics(folder)
            last = next((row for row in reversed(rows) if "eval/return" in row), None)
            if last and last["step"] >= stored["options"]["steps"]:
                runs.append(
                    (stored, rows, {"score": last["eval/return"], "seconds": series(rows, "seconds")[1].max(initial=0)})
                )
            else:
                missing[str(folder.path)] = "it has no evaluation at the end of its budget"
        envs = [(stored["eval_env"] or stored["env"])["name"] for stored, *_ in runs]
        problems = [Problem(env, size_in(stored["options"])) for env, (stored, *_) in zip(envs, runs, strict=True)]
        settings = [comparable(stored) for stored, *_ in runs]
        keys = telling_keys(problems, settings)
        methods = [labelled("default", {key: setting[key] for key in keys if key in setting}) for setting in settings]
        named = zip(problems, envs, methods, runs, strict=True)
        entries = [entry_of(problem, env, method, *run) for problem, env, method, run in named]
        for (problem, method, seed), count in Counter((e.problem, e.method, e.seed) for e in entries).most_common(1):
            if count > 1:
                raise ReverieError(
                    f"{count} of these runs are seed {seed} of {method} on {problem}. Leave out the copies."
                )
        return cls(
            f"{len(folders)} runs",
            entries,
            "the mean return of its last evaluation, at the end of its budget",
            missing=missing,
        )

    @cached_property
    def problems(self) -> list[Problem]:
        return list(dict.fromkeys(entry.problem for entry in self.entries))

    @cached_property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(entry.method for entry in self.entries))

    @cached_property
    def groups(self) -> dict[tuple[Problem, str], list[Entry]]:
        groups = defaultdict(list)
        for entry in self.entries:
            groups[entry.problem, entry.method].append(entry)
        return dict(groups)

    @cached_property
    def shared(self) -> list[Problem]:
        """Those that every method has a run on. Only they are aggregated."""
        return [
            problem for problem in self.problems if all((problem, method) in self.groups for method in self.methods)
        ]

    @property
    def baselines(self) -> dict[str, str]:
        pairs = self.pairs or dict.fromkeys(self.methods[1:], self.methods[0])
        return {method: baseline for method, baseline in pairs.items() if {method, baseline} <= set(self.methods)}

    @cached_property
    def scales(self) -> dict[str, tuple[float, float, str]]:
        """The scores of each task that count as 0 and 1, and where they come from."""
        scales = {}
        for task, env in {entry.problem.task: entry.env for entry in self.entries}.items():
            scores = [entry.result["score"] for entry in self.entries if entry.problem.task == task]
            if task in self.ranges:
                scales[task] = (*self.ranges[task], "the range in the study's file")
            elif known := published.known_range(env):
                scales[task] = (*known, "random and human scores" if env.startswith("atari/") else "0 and 1,000")
            else:
                scales[task] = (
                    min(scores),
                    max(scores) + (min(scores) == max(scores)),
                    "the worst and the best run here",
                )
        return scales

    def scores(self, problem: Problem, method: str) -> dict[int, float]:
        return {entry.seed: entry.result["score"] for entry in self.groups.get((problem, method), ())}

    def normalised(self, method: str) -> list[dict[int, float]]:
        """By shared problem and seed."""
        return [
            {
                seed: float(statistics.normalised(x, *self.scales[problem.task][:2]))
                for seed, x in self.scores(problem, method).items()
            }
            for problem in self.shared
        ]


def comparable(stored: Mapping[str, Any]) -> dict[str, Any]:
    """All that decides a run's result but its seed and its problem, with what tells most first."""
    options, logs, env = stored["options"], stored["data"], stored["env"] or {}
    ignored = {*ADJUSTABLE, "seed", size_key(options)} - {"steps"}
    return {
        **{key: options[key] for key in ("agent", "preset", "size", "optimism", "method") if key in options},
        "data": logs and ", ".join(logs["paths"] or [f"with mean return {logs['mean_return']}"]),
        "trained in": env.get("name"),
        "env_kwargs": (env.get("kwargs"), (stored["eval_env"] or {}).get("kwargs")),
        "functions": stored.get("functions"),
        **{key: value for key, value in options.items() if key not in ignored},
    }


def telling_keys(problems: Sequence[Problem], settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Enough keys to tell apart all settings that differ on one problem. None follows from those before."""

    def groups(keys: list[str]) -> int:
        return len(
            {
                (problem, *(repr(setting.get(key)) for key in keys))
                for problem, setting in zip(problems, settings, strict=True)
            }
        )

    keys: list[str] = []
    for key in dict.fromkeys(key for setting in settings for key in setting):
        keys += [key] * (groups([*keys, key]) > groups(keys))
    return keys
