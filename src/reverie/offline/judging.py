"""Estimating a policy's return in models that it was not trained in."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from reverie.data.dataset import join
from reverie.offline.baseline import Baseline, margin_of
from reverie.offline.config import SimulationConfig
from reverie.offline.curricula import Fixed
from reverie.offline.fitting import Panel
from reverie.offline.rules import Rules
from reverie.offline.simulator import Episodes, ModelSimulator
from reverie.offline.support import Support, hazard
from reverie.policies.policy import Controller, PolicyState
from reverie.ppo.network import RecurrentController
from reverie.runs.verdicts import Estimate, Verdict

EPISODES = 32
"""In each judge, for each call."""
VERDICT_CALLS = 4
TOLERANCE = 0.01
"""The share of its steps that noise may push the clone out of the support."""
SHARED_ERROR = 0.02
"""The share of a return that all judges may be wrong by alike."""


class Tally(NamedTuple):
    """Sums over each episode."""

    total: Float[Array, " batch"]
    worst: Float[Array, " batch"]
    """The return if, each time that the models may no longer hold, what follows is as bad as the logs allow."""
    best: Float[Array, " batch"]
    """Likewise, if it is as good."""
    trust: Float[Array, " batch"]
    """The chance that they have held so far."""
    steps: Float[Array, " batch"]
    unsupported: Float[Array, " batch"]


@jax.jit
def played(simulator: ModelSimulator, controller: Controller, key: PRNGKeyArray) -> Tally:
    """One episode in each lane. Lane i is in model i mod their number. Equal keys give equal starts and noise."""
    layout, models = simulator.rules.observations.layout, simulator.ensemble.size
    reach = 1 if isinstance(controller, RecurrentController) else jnp.inf  # others have been through their own bounds
    batch, (start_key, step_key) = EPISODES * models, jax.random.split(key)

    def advance(carry: tuple[Episodes, PolicyState, Bool[Array, " batch"], Tally]) -> Any:
        episodes, state, alive, tally = carry
        keys = jax.random.split(jax.random.fold_in(step_key, episodes.elapsed[0]), 3)
        state = controller.act(state, layout.from_vectors(episodes.observation.T), episodes.elapsed == 0, keys[0])
        step = simulator.predicted(episodes, jnp.clip(state.action, -reach, reach), jnp.arange(batch) % models, keys[1])

        left, lost = simulator.horizon - episodes.elapsed, tally.trust * jnp.maximum(step.strayed, hazard(step.strain))
        trusted = (tally.trust - lost) * step.reward
        worst, best = (trusted + lost * bound(left) for bound in (simulator.worst_return, simulator.best_return))
        more = Tally(step.reward, worst, best, -lost, jnp.ones(batch), step.unsupported)
        tally = jax.tree.map(lambda old, new: jnp.where(alive, old + new, old), tally, more)
        return step.episodes, state, alive & (left > 1) & ~jax.random.bernoulli(keys[2], step.ending), tally

    tally = Tally._make(jnp.full(batch, float(name == "trust")) for name in Tally._fields)
    start = simulator.started(batch, start_key), controller.initial_state(batch), jnp.ones(batch, bool), tally
    return jax.lax.while_loop(lambda carry: carry[2].any(), advance, start)[3]


class Judges:
    def __init__(
        self, panel: Panel, clone: RecurrentController, rules: Rules, config: SimulationConfig, baseline: Baseline
    ) -> None:
        """Episodes start and are cut as the `baseline`'s are. Of the `config`, only the range counts."""
        rules = replace(rules, start_fn=None)
        config = replace(
            config, noise="matched", horizon=baseline.horizon, logged_starts=float(baseline.starts_anywhere)
        )
        ensemble, support = panel.ensemble, Support(clone, panel.limits)
        self._simulator = jax.device_put(
            ModelSimulator(ensemble, Fixed(ensemble.size), config, 1, rules, support=support)
        )
        self._clone, self._baseline = clone, baseline

    @cached_property
    def noise_share(self) -> float:
        """How much of the models' error is played as noise.

        Real noise leaves the states like the logged ones. Error of a deterministic system, played as noise, does not.
        So this is the largest share at which the clone stays almost as well supported as with no noise.
        """

        def unsupported(share: float) -> float:
            return self._estimate(self._clone, share, jax.random.key(0)).unsupported

        limit = unsupported(0.0) + TOLERANCE
        return next((share for share in (1.0, 0.5, 0.25) if unsupported(share) <= limit), 0.0)

    def estimate(self, controller: Controller, key: PRNGKeyArray) -> Estimate:
        """A quick one, for ranking."""
        return self._estimate(controller, self.noise_share, key)

    def verdict(self, controller: Controller, key: PRNGKeyArray) -> Verdict:
        estimate, baseline = self._estimate(controller, self.noise_share, key, VERDICT_CALLS), self._baseline
        return Verdict(*estimate[:4], baseline.mean, baseline.margin, baseline.horizon)

    def _estimate(self, controller: Controller, noise_share: float, key: PRNGKeyArray, calls: int = 1) -> Estimate:
        """The real system is taken for one more draw of a judge, wherever the judges hold."""
        simulator = replace(self._simulator, noise_share=noise_share)
        tally = join([jax.device_get(played(simulator, controller, jax.random.fold_in(key, n))) for n in range(calls)])
        by_judge = tally.total.reshape(-1, count := simulator.ensemble.size).mean(0, float)
        mean, worst, best = (float(x.mean(dtype=float)) for x in (tally.total, tally.worst, tally.best))
        margin = (margin_of(by_judge, draws=1) if count > 1 else abs(mean)) + SHARED_ERROR * abs(mean)
        most = np.inf if simulator.rules.reward_fn else max(mean, float(simulator.best_return(simulator.horizon)))
        low, high = min(mean, worst) - margin, min(most, max(mean, best) + margin)
        return Estimate(mean, low, high, float(tally.unsupported.sum() / tally.steps.sum()), worst)
