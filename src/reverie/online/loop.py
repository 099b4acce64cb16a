"""The act-and-learn loop."""

from collections.abc import Mapping

import numpy as np

from reverie.envs.stream import EnvStream, Step
from reverie.online.config import OnlineConfig
from reverie.online.optimism import Schedule
from reverie.online.trainer import Trainer
from reverie.policies.policy import Controller
from reverie.runs.loop import Journal, require_finite
from reverie.storage import Stored


class Interaction:
    """The `Work` of an online run, from the stream's `first` step."""

    def __init__(self, trainer: Trainer, stream: EnvStream, first: Step, config: OnlineConfig, alpha: Schedule) -> None:
        self._trainer, self._stream, self._first, self._config, self._alpha = trainer, stream, first, config, alpha
        self._actions: np.ndarray | None = None

    @property
    def controller(self) -> Controller:
        return self._trainer.controller

    def advance(self, journal: Journal) -> None:
        actions = self._trainer.act(self._first) if self._actions is None else self._actions
        with journal.timing("env"):
            step, episodes = self._stream.step(actions, limit=self._config.run.steps - journal.steps)
        journal.steps += int(np.count_nonzero(~step.is_first))
        for episode in episodes:
            journal.write({"episode/return": episode.total_reward, "episode/length": episode.length})
            journal.show_return("return", episode.total_reward)
        with journal.timing("act"):
            self._actions = self._trainer.act(step)
        with journal.timing("update"):
            while self._trainer.updates_due > 0 and not journal.interrupt.is_set():
                self._learn(journal)

    def _learn(self, journal: Journal) -> None:
        alpha = self._alpha(journal.steps)
        metrics = self._trainer.update(alpha, journal.steps / self._config.run.steps)
        require_finite(metrics, self._trainer.counters.updates)
        journal.average(metrics if self._config.optimism.optimism == "none" else {**metrics, "optimism/alpha": alpha})
        journal.display.note_update()

    def totals(self, steps: int) -> dict[str, float]:
        return {"frames": steps * self._config.env.frames_per_step, "updates": self._trainer.counters.updates}

    def snapshot(self) -> dict[str, Mapping[str, np.ndarray]]:
        return self._trainer.snapshot()

    def restore(self, stored: Stored) -> None:
        self._trainer.restore(stored)
