"""The scores of many runs, arranged by problem and by method."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from reverie.errors import ReverieError
from reverie.reports.run import Rows, name_of, series
from reverie.runs.config import ADJUSTABLE
from reverie.runs.folder import RunFolder
from reverie.runs.metrics import read_metrics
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


def labelled(variant: str, setting: Mapping[str, Any]) -> str:
    parts = [f"{key} {value}" for key, value in setting.items() if key not in SIZES]
    return ", ".join(parts if parts and variant == "default" else [variant, *parts])


def size_in(options: Mapping[str, Any]) -> int | None:
    return next((int(options[key]) for key in SIZES if options.get(key)), None)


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
    def of_study(cls, study: Study) -> "Scoreboard":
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
        missing |= {name: reason.strip().rpartition("\n")[2] for name, reason in study.failures.items()}
        ranges = {task.name: task.range for task in tasks_of(plan) if task.range}
        return cls(plan.title, entries, protocol, ranges, pairs, plan.published, missing)

    @classmethod
    def of_runs(cls, folders: Sequence[RunFolder]) -> "Scoreboard":
        """Runs on one task are told apart by the options in which they differ."""
        configs, entries, missing = [folder.read_config() for folder in folders], [], {}
        values = defaultdict(set)
        for stored in configs:
            for key, value in comparable(stored).items():
                values[name_of(stored), key].add(repr(value))
        differing = {key for (_, key), found in values.items() if len(found) > 1}
        for folder, stored in zip(folders, configs, strict=True):
            rows, options = read_metrics(folder), comparable(stored)
            latest = {name: value for row in rows for name, value in row.items()}
            if "eval/return" not in latest:
                missing[str(folder.path)] = "it has no evaluation"
                continue
            method = labelled("default", {key: value for key, value in options.items() if key in differing})
            result = {"score": latest["eval/return"], "seconds": latest.get("seconds")}
            entries.append(
                entry_of(Problem(name_of(stored), size_in(options)), name_of(stored), method, stored, rows, result)
            )
        for (problem, method, seed), count in Counter((e.problem, e.method, e.seed) for e in entries).most_common(1):
            if count > 1:
                raise ReverieError(
                    f"{count} of these runs are seed {seed} of {method} on {problem}. Leave out the copies."
                )
        return cls(f"{len(folders)} runs", entries, "the mean return of its last evaluation", missing=missing)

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
    options = {
        key: value for key, value in stored["options"].items() if key == "steps" or key not in (*ADJUSTABLE, "seed")
    }
    return options | {
        "env_kwargs": (stored["env"] or {}).get("kwargs"),
        "data": stored["env"] and (stored["data"] or {}).get("name"),
    }
