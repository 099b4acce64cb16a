"""How much the task, unfamiliar states and entropy should each weigh, given what the task has paid so far."""

from typing import NamedTuple

import jax.numpy as jnp
import optax

from reverie.core.layers import constant
from reverie.core.returns import ReturnRange
from reverie.envs.stream import Step
from reverie.online.algorithm import Scalar

LEAST_SHARE_OF_BETA = 0.04
LEAST_FLOOR = 1e-3
"""Below this, the errors of the model's predictions would be magnified too."""
EASY = 0.1
"""A reward that is earned on this share of steps needs no practice."""
COMMON = 0.2, 0.4
"""From the first of these shares of steps to the second, a reward becomes one that the agent could settle for."""
LURE = 20
"""Such a reward weighs as if returns differed by at least this many of it."""
RARE = 0.25
"""A cost is rare if the mean reward has never been this share of it."""


class Rewards(NamedTuple):
    low: Scalar
    high: Scalar
    mean: Scalar
    least_mean: Scalar
    least_living: Scalar
    """The least reward of a step that did not end its episode."""

    @classmethod
    def unseen(cls) -> Rewards:
        return cls(constant(1e38), constant(-1e38), constant(0), constant(0), constant(1e38))

    def updated(self, steps: Step) -> Rewards:
        """An episode's first step has no reward, and after its end all are zero."""
        paid = ~steps.is_first
        seen, counts = jnp.stack([steps.reward, 0 * steps.reward]), jnp.stack([paid, steps.is_terminal])
        low, high = seen.min(initial=self.low, where=counts), seen.max(initial=self.high, where=counts)
        least_living = steps.reward.min(initial=self.least_living, where=paid & ~steps.is_terminal & ~steps.is_last)
        new = self._replace(low=low, high=high, least_living=least_living)
        latest = jnp.maximum(steps.reward, new._worst).sum(where=paid) / jnp.maximum(1, paid.sum())
        mean = optax.incremental_update(latest, self.mean, jnp.where(self.high < self.low, 1, 0.02))
        return new._replace(mean=mean, least_mean=jnp.minimum(self.least_mean, mean))

    def share_of_beta(self, returns: ReturnRange) -> Scalar:
        """All of it while all rewards are equal. After that it is the smaller of two shares.

        One is small while the best reward seen is seldom earned, or all there is to learn is how to avoid a mishap.
        The other is 1/n if good and bad returns lie n rewards apart, as they do where rewards are dense.
        """
        only_rare_costs = (self.high <= 0) & (self.least_mean > RARE * self.low)
        mastery = LEAST_SHARE_OF_BETA + jnp.where(only_rare_costs | self._pays_for_living, 0, self._attainment)
        sparsity = jnp.minimum(1, 1 / self._spread(returns))
        return jnp.where(self.high > self.low, jnp.minimum(mastery, sparsity), 1)

    def share_of_entropy(self, returns: ReturnRange) -> Scalar:
        """All of it, unless rewards differ and returns lie less than one of them apart."""
        return jnp.where(self.high > self.low, jnp.minimum(1, self._spread(returns)), 1)

    def gain(self, returns: ReturnRange, beta: Scalar) -> Scalar:
        """What the task's advantages are multiplied by. They were divided by max(1, S), whatever the rewards' size."""
        return self._magnification(returns, beta) * self._damping(returns, beta)

    def _magnification(self, returns: ReturnRange, beta: Scalar) -> Scalar:
        """Lowers that 1 to twice the largest reward.

        Costs alone are not magnified: they would keep the agent from finding what is worth them. So would a small
        reward that is easy to earn, which is magnified only as β falls from 1 to 0.
        """
        floor = jnp.where(self.high > 0, jnp.clip(2 * jnp.maximum(self.high, -self.low), LEAST_FLOOR, 1), 1)
        ease = jnp.where(self.high > self.low, jnp.minimum(1, self._attainment / EASY), 1)
        return (returns.scale / jnp.maximum(floor, returns.high - returns.low)) ** (1 - jnp.minimum(beta, ease))

    def _damping(self, returns: ReturnRange, beta: Scalar) -> Scalar:
        """Raises that 1 while the best reward seen is large and common, until β falls from 1 to 0."""
        start, end = COMMON
        common = jnp.clip((self._attainment - start) / (end - start), 0, 1)
        lure = jnp.where((self.high > jnp.maximum(0, self.low)) & ~self._pays_for_living, common, 0)
        return (returns.scale / jnp.maximum(returns.scale, LURE * self._span)) ** jnp.minimum(beta, lure)

    @property
    def _pays_for_living(self) -> Scalar:
        """Every step that goes on pays the best reward, so all that is known of the task is that endings cost."""
        return (self.high > 0) & (self.least_living == self.high)

    @property
    def _attainment(self) -> Scalar:
        """The mean reward, from 0 at the worst seen to 1 at the best."""
        return jnp.maximum(0, (self.mean - self._worst) / self._span)

    @property
    def _span(self) -> Scalar:
        """What the best reward adds to the worst. What every step pays alike is no part of it."""
        return self.high - self._worst

    @property
    def _worst(self) -> Scalar:
        """Costs do not count once some reward is positive. Beside one large penalty, all rewards would seem alike."""
        return jnp.where(self.high > 0, jnp.maximum(0, self.low), self.low)

    def _spread(self, returns: ReturnRange) -> Scalar:
        """From bad to good returns, in units of the largest reward that counts.

        The span would not do: a critic errs in proportion to what every step pays, and so widens the range of returns.
        """
        return jnp.abs(returns.high - returns.low) / jnp.maximum(self.high, -self._worst)
