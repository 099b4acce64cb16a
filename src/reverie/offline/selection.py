"""Choosing the policy to deliver, with no environment."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from reverie.offline.cloning import sharpened
from reverie.offline.config import OfflineConfig
from reverie.offline.judging import Judges
from reverie.ppo.network import RecurrentController
from reverie.runs.journal import Journal


class Standing(NamedTuple):
    leader: RecurrentController
    score: Any
    number: Any
    """The leader's. Candidates are numbered as they come, the two clones first."""
    entered: Any
    judged_at: Any
    """The steps of training behind the latest candidate."""


class Selection:
    def __init__(
        self,
        judges: Judges,
        clone: RecurrentController,
        config: OfflineConfig,
        save: Callable[[int, RecurrentController], None],
    ) -> None:
        """`save` is given each candidate, with its number."""
        self.judges, self._clone, self._config, self._save = judges, clone, config, save
        self._ranking_key, self._verdict_key = jax.random.split(jax.random.key(config.run.seed ^ 0x1D6E))
        self.standing = Standing(clone, np.float64(-np.inf), *np.zeros(3, np.int64))

    def attend(self, controller: Callable[[], RecurrentController], journal: Journal, is_last: bool = False) -> None:
        """Judge whatever has come due."""
        if not self.standing.entered:
            self._enter(self._clone, journal)
            self._enter(sharpened(self._clone), journal)
        stages = (
            np.array([self.standing.judged_at, journal.steps])
            * self._config.safety.candidates
            // self._config.run.steps
        )
        if stages[0] < stages[1] or (is_last and self.standing.judged_at < journal.steps):
            self._enter(jax.tree.map(np.array, controller()), journal)

    def conclude(self, journal: Journal) -> None:
        """The verdict comes from new episodes, since the leader was partly lucky in those that ranked it."""
        verdict = self.judges.verdict(self.standing.leader, self._verdict_key)
        journal.write(verdict.row() | {"verdict/candidate": int(self.standing.number)})

    def _enter(self, controller: RecurrentController, journal: Journal) -> None:
        standing, estimate = self.standing, self.judges.estimate(controller, self._ranking_key)
        self._save(number := int(standing.entered), controller)
        journal.write({f"candidate/{name}": value for name, value in {"number": number, **estimate._asdict()}.items()})
        if estimate.score >= standing.score or self._config.safety.deliver == "last":
            standing = standing._replace(leader=controller, score=np.float64(estimate.score), number=standing.entered)
        self.standing = standing._replace(entered=standing.entered + 1, judged_at=np.int64(journal.steps))
