"""The act-and-learn loop."""

import numpy as np

from reverie.envs.stream import EnvStream
from reverie.online.config import OnlineConfig
from reverie.online.optimism import Lean, Schedule, beta_at
from reverie.online.trainer import Trainer
from reverie.policies.policy import Controller
from reverie.runs.journal import Journal
from reverie.storage import Group, Stored

PRETRAINING_ROW = 250


def learn(trainer: Trainer, lean: Lean, progress: float, journal: Journal) -> None:
    with journal.timing("sample"):
        batch, places = trainer.sample()
    with journal.timing("update"):
        journal.learned(trainer.update(batch, places, lean, progress))


def rehearse(trainer: Trainer, progress: float, journal: Journal) -> None:
    learn(trainer, Lean(), progress, journal)
    with journal.timing("update"):
        trainer.wait()


class Rehearsal:
    """The `Work` of a run that has only logs in its replay. Its steps are updates."""

    def __init__(self, trainer: Trainer, budget: int) -> None:
        self._trainer, self._budget = trainer, budget
        self.snapshot, self.restore, self.tidy = trainer.snapshot, trainer.restore, trainer.replay.tidy

    @property
    def controller(self) -> Controller:
        return self._trainer.controller

    def conclude(self, journal: Journal) -> None:
        """One model cannot judge the policy that was trained in it."""

    def is_busy(self, steps: int) -> bool:
        return False

    def advance(self, journal: Journal) -> None:
        rehearse(self._trainer, journal.steps / self._budget, journal)
        journal.steps += 1

    def totals(self, steps: int) -> dict[str, float]:
        return {"frames": 0, "updates": steps}


class Interaction:
    """The `Work` of an online run."""

    def __init__(self, trainer: Trainer, stream: EnvStream, config: OnlineConfig, alpha: Schedule) -> None:
        self._trainer, self._stream, self._config, self._alpha = trainer, stream, config, alpha
        self._in_real_time, self._is_warm, self._abandoned = config.run.updates_between_episodes, False, 0
        self._waits_for_write_back = trainer.budget.places[1] != "device" or config.optimism.on_reward
        """If so, an update's time would otherwise count as the next one's sampling."""

    @property
    def controller(self) -> Controller:
        return self._trainer.controller

    def is_busy(self, steps: int) -> bool:
        return self._is_playing(steps) or self._can_update(steps)

    def advance(self, journal: Journal) -> None:
        if (remaining := (self._config.run.pretrain_updates or 0) - self._trainer.counters.updates) > 0:
            self._pretrain(journal, remaining)
            return
        if not self._can_update(journal.steps):
            self._play(journal)
        while self._can_update(journal.steps) and not journal.interrupt.is_set():
            optimism, progress = self._config.optimism, journal.steps / self._config.run.steps
            lean = Lean(self._alpha(journal.steps), optimism.eta, beta_at(optimism, progress))
            learn(self._trainer, lean, progress, journal)
            journal.average({"optimism/alpha": lean.alpha} if optimism.on_dynamics else {})
            if self._in_real_time or (self._waits_for_write_back and self._can_update(journal.steps)):
                with journal.timing("update"):
                    self._trainer.wait()

    def totals(self, steps: int) -> dict[str, float]:
        return {"frames": steps * self._config.env.frames_per_step, "updates": self._trainer.counters.updates}

    def snapshot(self) -> dict[str, Group]:
        return {**self._trainer.snapshot(), "stream": self._stream.snapshot()}

    def restore(self, stored: Stored) -> None:
        self._trainer.restore(stored)
        self._abandoned = self._stream.restore(stored.group("stream"), replaying=not self._in_real_time)

    def conclude(self, journal: Journal) -> None:
        """The latest policy is the one to deliver."""

    def tidy(self) -> None:
        self._trainer.replay.tidy()

    def _is_playing(self, steps: int) -> bool:
        """Whether an episode is under way that nothing may hold up."""
        return self._in_real_time and self._is_warm and self._stream.in_mid_episode and steps < self._config.run.steps

    def _can_update(self, steps: int) -> bool:
        return self._trainer.updates_due > 0 and not self._stream.in_mid_round and not self._is_playing(steps)

    def _pretrain(self, journal: Journal, remaining: int) -> None:
        updates = self._trainer.counters.updates + 1
        rehearse(self._trainer, 0.0, journal)
        if remaining == 1 or updates % PRETRAINING_ROW == 0:
            journal.write_periodic_row(self.totals(0))
            journal.display.say(f"{updates:,} updates on the logs, {remaining - 1:,} to go.")
        if remaining == 1:
            journal.position.evaluated_at = -1  # so that what the logs alone have taught is evaluated

    def _play(self, journal: Journal) -> None:
        trainer, stream = self._trainer, self._stream
        if self._abandoned and not self._in_real_time:
            journal.display.say(f"{self._abandoned} environments could not be restored, so they begin new episodes.")
            self._abandoned = 0
        if self._in_real_time and not self._is_warm:  # acting is compiled before the first episode, and not in it
            for _ in range(2):
                trainer.act(stream.example, np.zeros(len(stream), bool), 0)
            stream.start_over()
            self._is_warm = True
        with journal.timing("env"):
            tick = stream.tick(trainer.actions, limit=self._config.run.steps - journal.steps)
        with journal.timing("update"):
            trainer.wait()
        with journal.timing("act"):
            trainer.act(tick.step, tick.moved, stream.rounds)
        if not stream.in_mid_round:
            trainer.begin_if_ready()
        journal.steps += tick.decisions
        for episode in tick.ended:
            journal.write({"episode/return": episode.total_reward, "episode/length": episode.length})
            journal.show_return("return", episode.total_reward)
