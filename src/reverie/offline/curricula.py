"""Which model each episode is played in. The models are the levels of prioritized level replay."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from reverie.offline.config import CurriculumConfig

Levels = Int[Array, " batch"]


def positive_value_loss(advantages: Array) -> Array:
    """The paper's estimate of regret (section 3.2): the sum is clipped, not each of its terms."""
    return jnp.maximum(advantages, 0)


def mean_by_level(values: Array, levels: Array, count: int) -> tuple[Float[Array, " levels"], Float[Array, " levels"]]:
    """The mean over all the steps in each level, whether or not their episodes have ended, and the number of them."""
    is_in = levels.ravel() == jnp.arange(count)[:, None]
    steps = is_in.sum(1)
    return jnp.sum(is_in * values.ravel(), 1) / jnp.maximum(1, steps), steps


class Curriculum(Protocol):
    """A pytree that holds its own state."""

    def choose(self, levels: Levels, is_first: Bool[Array, " batch"], key: PRNGKeyArray) -> tuple[Self, Levels]:
        """The level of each episode's next step."""

    def learn(self, levels: Int[Array, "time batch"], advantages: Float[Array, "time batch"]) -> Self:
        """Take note of a rollout."""

    def figures(self) -> dict[str, Float[Array, " levels"]]:
        """What is worth logging for each level."""


class Stateless(eqx.Module):
    def learn(self, levels: Array, advantages: Array) -> Self:
        return self

    def figures(self) -> dict[str, Array]:
        return {}


class Fixed(Stateless):
    """Environment i stays in level i mod `count`. With one level, this is the paper's WM baseline."""

    count: int = eqx.field(static=True)

    def choose(self, levels: Levels, is_first: Array, key: PRNGKeyArray) -> tuple[Self, Levels]:
        return self, jnp.arange(len(levels)) % self.count


class Uniform(Stateless):
    """Domain randomisation: DR draws a level for each episode, and DR_STEP for each step."""

    count: int = eqx.field(static=True)
    every_step: bool = eqx.field(static=True)

    def choose(self, levels: Levels, is_first: Array, key: PRNGKeyArray) -> tuple[Self, Levels]:
        return self, jnp.where(is_first | self.every_step, jax.random.randint(key, levels.shape, 0, self.count), levels)


class LevelReplay(eqx.Module):
    """P = (1 - ρ) P_S + ρ P_C (Jiang et al., 2021), where P_S ∝ rank^(-1/β) and P_C ∝ the draws waited."""

    scores: Float[Array, " levels"]
    seen: Bool[Array, " levels"]
    waits: Int[Array, " levels"]
    step_score: Callable[[Array], Array] = eqx.field(static=True)
    config: CurriculumConfig = eqx.field(static=True)

    def by_rank(self) -> Float[Array, " levels"]:
        """Equal scores share the weights of their ranks, as if ties were broken at random."""
        ranks = jnp.arange(1.0, len(self.scores) + 1)
        above, level = self.scores > self.scores[:, None], self.scores == self.scores[:, None]
        first, ties = above.sum(1, keepdims=True), level.sum(1, keepdims=True)
        weights = jax.nn.softmax(-jnp.log(ranks) / self.config.temperature)
        return jnp.sum(weights * ((first < ranks) & (ranks <= first + ties)) / ties, 1)

    def probabilities(self) -> Float[Array, " levels"]:
        """Levels that have no score yet come first."""
        waits = jnp.where(self.waits.any(), self.waits, 1)
        law = (1 - self.config.staleness) * self.by_rank() + self.config.staleness * waits / waits.sum()
        return jnp.where(self.seen.all(), law, ~self.seen / jnp.maximum(1, jnp.sum(~self.seen)))

    def choose(self, levels: Levels, is_first: Array, key: PRNGKeyArray) -> tuple[Self, Levels]:
        """Levels are drawn one at a time, since each draw changes the staleness."""

        def draw(carry: tuple[Self, Levels, Array]) -> tuple[Self, Levels, Array]:
            replay, levels, waiting = carry
            env = waiting.argmax()
            level = jax.random.choice(jax.random.fold_in(key, env), len(self.scores), p=replay.probabilities())
            replay = replace(replay, waits=(replay.waits + 1).at[level].set(0))
            return replay, levels.at[env].set(level), waiting.at[env].set(False)

        return jax.lax.while_loop(lambda carry: carry[2].any(), draw, (self, levels, is_first))[:2]

    def learn(self, levels: Array, advantages: Array) -> Self:
        latest, steps = mean_by_level(self.step_score(advantages), levels, len(self.scores))
        rate = jnp.where(self.seen, self.config.score_rate, 1) * (steps > 0)
        return replace(self, scores=self.scores + rate * (latest - self.scores), seen=self.seen | (steps > 0))

    def figures(self) -> dict[str, Array]:
        return {"score": self.scores, "probability": self.probabilities()}


def curriculum(config: CurriculumConfig, levels: int) -> Curriculum:
    if config.method == "single":
        return Fixed(1)
    if config.method in ("dr", "dr-step"):
        return Uniform(levels, every_step=config.method == "dr-step")
    step_score = positive_value_loss if config.method == "plr-pvl" else jnp.abs
    return LevelReplay(jnp.zeros(levels), jnp.zeros(levels, bool), jnp.zeros(levels, int), step_score, config)
