"""The act-and-learn loop, with its logging, evaluation and checkpoints."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from statistics import fmean
from threading import Event

import numpy as np

from reverie.envs.stream import EnvStream, Episode, Step
from reverie.errors import ReverieError
from reverie.online.config import TrainConfig
from reverie.online.evaluation import Evaluation
from reverie.online.optimism import Schedule
from reverie.online.policy import Controller
from reverie.online.trainer import Trainer, controller_of
from reverie.runs.arrays import save_arrays
from reverie.runs.folder import RunFolder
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


@dataclass
class Position:
    """How far a run has come: the header of its checkpoint."""

    steps: int = 0
    """The decisions made, over all environments."""
    seconds: float = 0.0
    log_size: int = 0
    finished_at: int = 0
    """The latest budget that was spent to its end, the final evaluation included."""


@dataclass(kw_only=True)
class Loop:
    trainer: Trainer
    stream: EnvStream
    config: TrainConfig
    position: Position
    folder: RunFolder
    log: MetricLog
    display: Display
    interrupt: Event
    alpha: Schedule
    save_policy: Callable[[Controller], None]
    evaluate: Evaluator | None
    eval_every: int

    def __post_init__(self) -> None:
        self._began = time.monotonic() - self.position.seconds
        self._saved = time.monotonic()
        self._updates_before = self.trainer.counters.updates
        self._window = Window(self.steps)
        self._recent: deque[float] = deque(maxlen=10)

    @property
    def steps(self) -> int:
        return self.position.steps

    def run(self, first: Step) -> None:
        """Train from the stream's `first` step. Unless the weights diverge, any stop leaves a checkpoint."""
        if not self.folder.checkpoint.exists():
            self._save()
        try:
            self._train(first)
            self._evaluate()
        except Diverged:
            raise
        except Exception:
            self._save()
            raise
        if self.interrupt.is_set():
            self._save()
            raise KeyboardInterrupt(f"Stopped at step {self.steps:,}. Continue with: reverie resume {self.folder.path}")
        self.position.finished_at = self.steps
        self._save()
        self.display.update(self.steps, force=True)

    def _train(self, step: Step) -> None:
        run = self.config.run
        actions = self.trainer.act(step)
        while self.steps < run.steps and not self.interrupt.is_set():
            before = self.steps
            with self._window.timing("env"):
                step, episodes = self.stream.step(actions, limit=run.steps - self.steps)
            self._count(step, episodes)
            with self._window.timing("act"):
                actions = self.trainer.act(step)
            with self._window.timing("update"):
                self._learn()

            if self.steps == run.steps:
                self._write_window()
                return
            if before // self.eval_every < self.steps // self.eval_every:
                with self._window.timing("eval"):
                    self._evaluate()
            if before // run.log_every < self.steps // run.log_every:
                self._write_window()
            if time.monotonic() - self._saved >= run.checkpoint_seconds:
                self._save()
            self.display.update(self.steps)

    def _count(self, step: Step, episodes: list[Episode]) -> None:
        self.position.steps += int(np.count_nonzero(~step.is_first))
        for episode in episodes:
            self.log.write(self.steps, {"episode/return": episode.total_reward, "episode/length": episode.length})
            self._recent.append(episode.total_reward)
            self.display.returns["return"] = fmean(self._recent)

    def _learn(self) -> None:
        while self.trainer.updates_due > 0 and not self.interrupt.is_set():
            alpha = self.alpha(self.steps)
            metrics = self.trainer.update(alpha, self.steps / self.config.run.steps)
            if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
                raise Diverged(
                    f"Training diverged at update {self.trainer.counters.updates}: {broken[0]} is not finite. Those "
                    "weights were not saved. Check the scale of rewards, or start a new run at a lower learning_rate."
                )
            if self.config.optimism.optimism != "none":
                metrics["optimism/alpha"] = alpha
            self._window.updates.append(metrics)
            if self.trainer.counters.updates == self._updates_before + 1:  # the one that was compiled
                self.display.restart_clock()

    def _evaluate(self) -> None:
        if self.evaluate is None or self.interrupt.is_set():
            return
        result = self.evaluate(controller_of(self.trainer.state), self.interrupt.is_set)
        if self.interrupt.is_set():
            return
        self.log.write(self.steps, {"eval/return": result.mean, "eval/returns": result.returns.tolist()})
        self.display.returns["eval"] = result.mean
        if result.unfinished:
            self.display.say(
                f"{result.unfinished} evaluation episodes were cut after {result.lengths.max():,} steps. "
                "If episodes need not end, set time_limit."
            )

    def _write_window(self) -> None:
        totals = {"frames": self.steps * self.config.env.frames_per_step, "updates": self.trainer.counters.updates}
        self.log.write(
            self.steps, {**totals, "seconds": time.monotonic() - self._began, **self._window.summary(self.steps)}
        )
        self._window = Window(self.steps)

    def _save(self) -> None:
        # The policy goes first: a checkpoint that says the run is over must not stand beside an older policy.
        self.save_policy(controller_of(self.trainer.state))
        self.position.seconds, self.position.log_size = time.monotonic() - self._began, self.log.size
        save_arrays(
            self.folder.checkpoint, "checkpoint", {"position": asdict(self.position)}, **self.trainer.snapshot()
        )
        self._saved = time.monotonic()
