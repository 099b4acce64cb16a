"""The act-and-learn loop, with its logging, evaluation and checkpoints."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from reverie.envs.stream import EnvStream, Episode, Step
from reverie.errors import ReverieError
from reverie.online.config import TrainConfig
from reverie.online.evaluation import Evaluation
from reverie.online.optimism import Schedule
from reverie.online.policy import Controller
from reverie.online.trainer import Trainer, controller_of
from reverie.runs.arrays import open_arrays, save_arrays
from reverie.runs.folder import RunFolder
from reverie.runs.interrupts import deferred_interrupts
from reverie.runs.metrics import MetricLog
from reverie.runs.progress import Display

Evaluator = Callable[[Controller, Callable[[], bool]], Evaluation]
"""Scores a controller, giving up early if its second argument turns true."""


class Diverged(ReverieError):
    """The weights are no longer finite, so they must not be saved."""


@dataclass
class Window:
    """What has happened since the last row of metrics."""

    steps: int
    began: float = field(default_factory=time.monotonic)
    updates: list[dict[str, float]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.seconds[activity] = self.seconds.get(activity, 0) + time.monotonic() - began

    def summary(self, steps: int) -> dict[str, float]:
        names = self.updates[0] if self.updates else ()
        return {
            **{name: fmean(update[name] for update in self.updates) for name in names},
            **{f"time/{activity}": seconds for activity, seconds in self.seconds.items()},
            "steps_per_second": (steps - self.steps) / (time.monotonic() - self.began),
        }


@dataclass(kw_only=True)
class Loop:
    trainer: Trainer
    stream: EnvStream
    config: TrainConfig
    folder: RunFolder
    display: Display
    alpha: Schedule
    save_policy: Callable[[Controller], None]
    evaluate: Evaluator | None
    eval_every: int
    steps: int = 0
    """The decisions made so far, over all environments."""
    _compiled: bool = False
    _log_size: int = 0
    _seconds_before: float = 0.0
    _recent: deque[float] = field(default_factory=lambda: deque(maxlen=10))

    def restore(self) -> None:
        with open_arrays(self.folder.checkpoint) as (header, stored):
            self.steps, self._log_size, self._seconds_before = header["steps"], header["log_size"], header["seconds"]
            self.trainer.restore(stored)

    def run(self, first: Step) -> None:
        """Train from the stream's `first` step. Unless the weights diverge, any stop leaves a checkpoint."""
        self._began = time.monotonic()
        log = MetricLog(self.folder, self.steps, self._log_size)
        with closing(log) as self._log, deferred_interrupts() as self._interrupt:
            if not self.folder.checkpoint.exists():
                self._save()
            try:
                self._train(first)
            except Diverged:
                raise
            except Exception:
                self._save()
                raise
            self._save()
        if self._interrupt.is_set():
            raise KeyboardInterrupt(f"Stopped at step {self.steps:,}. Continue with: reverie resume {self.folder.path}")

    def _train(self, step: Step) -> None:
        run = self.config.run
        self._window, saved = Window(self.steps), time.monotonic()
        actions = self.trainer.act(step)
        while self.steps < run.steps and not self._interrupt.is_set():
            before = self.steps
            with self._window.timing("env"):
                step, episodes = self.stream.step(actions, limit=run.steps - self.steps)
            self._count(step, episodes)
            with self._window.timing("act"):
                actions = self.trainer.act(step)
            with self._window.timing("update"):
                self._learn()

            finished = self.steps == run.steps
            if finished or before // run.log_every < self.steps // run.log_every:
                self._write_window()
            if self.evaluate and (finished or before // self.eval_every < self.steps // self.eval_every):
                with self._window.timing("eval"):
                    self._evaluate(self.evaluate)
            if not finished and time.monotonic() - saved >= run.checkpoint_seconds:
                self._save()
                saved = time.monotonic()
            self.display.update(self.steps, force=finished)

    def _count(self, step: Step, episodes: list[Episode]) -> None:
        self.steps += int(np.count_nonzero(~step.is_first))
        for episode in episodes:
            self._log.write(self.steps, {"episode/return": episode.total_reward, "episode/length": episode.length})
            self._recent.append(episode.total_reward)
            self.display.returns["return"] = fmean(self._recent)

    def _learn(self) -> None:
        while self.trainer.updates_due > 0 and not self._interrupt.is_set():
            alpha = self.alpha(self.steps)
            metrics = self.trainer.update(alpha, self.steps / self.config.run.steps)
            if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
                raise Diverged(
                    f"Training diverged at update {self.trainer.counters.updates}: {broken[0]} is not finite. The last "
                    "checkpoint is intact. Check the scale of rewards and observations, or lower learning_rate."
                )
            if self.config.optimism.optimism != "none":
                metrics["optimism/alpha"] = alpha
            self._window.updates.append(metrics)
            if not self._compiled:
                self._compiled = True
                self.display.restart_clock()

    def _evaluate(self, evaluate: Evaluator) -> None:
        result = evaluate(controller_of(self.trainer.state), self._interrupt.is_set)
        if not self._interrupt.is_set():
            self._log.write(self.steps, {"eval/return": result.mean, "eval/returns": result.returns.tolist()})
            self.display.returns["eval"] = result.mean

    def _write_window(self) -> None:
        frames = self.steps * (self.config.env.action_repeat or 1)
        totals = {"frames": frames, "updates": self.trainer.counters.updates, "seconds": self._seconds}
        self._log.write(self.steps, totals | self._window.summary(self.steps))
        self._window = Window(self.steps)

    @property
    def _seconds(self) -> float:
        return self._seconds_before + time.monotonic() - self._began

    def _save(self) -> None:
        # The policy goes first: a checkpoint that says the run is over must not stand beside an older policy.
        self.save_policy(controller_of(self.trainer.state))
        header = {"steps": self.steps, "log_size": self._log.size, "seconds": self._seconds}
        save_arrays(self.folder.checkpoint, header, **self.trainer.snapshot())
