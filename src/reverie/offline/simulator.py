"""The ensemble as a simulator of full-length episodes."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from reverie.core.distributions import Joint, PerExample, categoricals
from reverie.core.layers import Activations
from reverie.offline.config import SimulationConfig
from reverie.offline.curricula import Curriculum
from reverie.offline.ensemble import Ensemble, Prediction
from reverie.offline.rules import Rules
from reverie.ppo.simulator import Outcome


class Episodes(NamedTuple):
    observation: Float[Array, "features batch"]
    elapsed: Int[Array, " batch"]
    is_whole: Bool[Array, " batch"]
    """Whether the episode began as a real one does, so that its return can be compared with the logs'."""


class ModelState(NamedTuple):
    episodes: Episodes
    levels: Int[Array, " batch"]
    curriculum: Curriculum


class Info(NamedTuple):
    level: Int[Array, "*time batch"]
    is_whole: Bool[Array, "*time batch"]
    out_of_range: Bool[Array, "*time batch"]


class ModelSimulator(eqx.Module):
    ensemble: Ensemble
    curriculum: Curriculum
    """As it is before training."""
    config: SimulationConfig = eqx.field(static=True)
    discount: float = eqx.field(static=True)
    rules: Rules = eqx.field(static=True)
    staggered: bool = eqx.field(static=True, default=True)
    """Cut the first episodes short at random, so that they do not all pass through the same phases together."""

    @property
    def horizon(self) -> int:
        assert self.config.horizon
        return self.config.horizon

    def reset(self, batch: int, key: PRNGKeyArray) -> tuple[ModelState, Activations]:
        start_key, level_key, clock_key = jax.random.split(key, 3)
        episodes = self._started(batch, start_key)
        if self.staggered:
            elapsed = jax.random.randint(clock_key, (batch,), 0, self.horizon)
            episodes = Episodes(episodes.observation, elapsed, episodes.is_whole & (elapsed == 0))
        curriculum, levels = self.curriculum.choose(jnp.zeros(batch, int), jnp.ones(batch, bool), level_key)
        return ModelState(episodes, levels, curriculum), episodes.observation

    def step(
        self, state: ModelState, action: Activations, key: PRNGKeyArray
    ) -> tuple[ModelState, Outcome, Activations]:
        model_key, start_key, level_key = jax.random.split(key, 3)
        episodes = state.episodes
        observation, reward, ending, strayed = self.predicted(episodes.observation, action, state.levels, model_key)
        terminated = jax.random.bernoulli(jax.random.split(model_key, 3)[2], ending)
        if self.config.out_of_range == "end":
            reward, terminated = jnp.where(strayed, self._worst_return(), reward), terminated | strayed

        episodes = Episodes(observation, episodes.elapsed + 1, episodes.is_whole)
        truncated = (episodes.elapsed >= self.horizon) & ~terminated
        outcome = Outcome(observation, reward, terminated, truncated, Info(state.levels, episodes.is_whole, strayed))
        fresh = self._started(len(reward), start_key)
        episodes = jax.tree.map(lambda new, old: jnp.where(outcome.is_last, new, old), fresh, episodes)
        curriculum, levels = state.curriculum.choose(state.levels, outcome.is_last, level_key)
        return ModelState(episodes, levels, curriculum), outcome, episodes.observation

    def predicted(
        self, before: Activations, action: Activations, levels: Array, key: PRNGKeyArray
    ) -> tuple[Activations, PerExample, PerExample, Bool[Array, " batch"]]:
        """The next observation, the reward, the chance of termination, and whether the step left the logged range."""
        rules, action = self.rules, jnp.clip(action, -1, 1)
        observation, reward, ending = self._sampled(before, action, levels, key)
        if rules.reward_fn:
            reward = rules.apply(rules.reward_fn, before, action, observation).astype(float)
        if rules.termination_fn:
            ending = rules.apply(rules.termination_fn, before, action, observation).astype(bool).astype(float)
        observation, strayed = self._confined(observation)  # only now, or a rule's threshold could lie out of reach
        return observation, reward, ending, strayed

    def _started(self, batch: int, key: PRNGKeyArray) -> Episodes:
        survey = self.ensemble.survey
        draw_key, rule_key = jax.random.split(key)
        kind, row = jax.random.uniform(draw_key, (2, batch))
        starts, states = (
            jnp.asarray(table)[(row * len(table)).astype(int)].T for table in (survey.starts, survey.states)
        )
        starts = self.rules.starts(batch, rule_key) if self.rules.start_fn else starts
        is_whole = kind >= self.config.logged_starts
        return Episodes(jnp.where(is_whole, starts, states), jnp.zeros(batch, int), is_whole)

    def _sampled(
        self, observation: Activations, action: Activations, levels: Array, key: PRNGKeyArray
    ) -> tuple[Activations, PerExample, PerExample]:
        """Each episode's own model's next observation, reward and chance of termination."""
        ensemble, layout = self.ensemble, self.rules.observations.layout
        noise_key, class_key = jax.random.split(key)

        def own(x: Array) -> Array:
            is_own = jnp.arange(ensemble.size).reshape(-1, *[1] * (x.ndim - 1)) == levels
            return jnp.where(is_own, x, 0).sum(0)

        prediction: Prediction = jax.tree.map(own, ensemble.predict(observation, action))
        variance = ensemble.errors.squared[..., None]
        variance = variance.mean(1, keepdims=True) if self.config.noise == "shared" else variance
        noise = (
            (self.config.noise != "none")
            * jnp.sqrt(own(variance))
            * jax.random.normal(noise_key, prediction.reals.shape)
        )
        reals = ensemble.survey.targets.restored(prediction.reals + noise)
        parts = [observation[: layout.real_width] + reals[1:]]
        if layout.counts:
            parts.append(Joint(categoricals(prediction.logits, layout.counts)).sample(class_key))
        return jnp.concatenate(parts), jnp.clip(reals[0], *ensemble.survey.rewards), jax.nn.sigmoid(prediction.ending)

    def _confined(self, observation: Activations) -> tuple[Activations, Bool[Array, " batch"]]:
        """The observation clipped to the logged range, widened except at walls, and where it had left the data."""
        (low, high), walls = self.ensemble.survey.edges, self.ensemble.survey.walls
        margins = ~walls * self.config.range_margin * (high - low)
        low, high = low - margins[0], high + margins[1]
        reals, one_hots = jnp.split(observation, [len(low)])
        strayed = (~walls[0] & (reals < low)) | (~walls[1] & (reals > high)) | jnp.isnan(reals)
        return jnp.concatenate([jnp.clip(jnp.nan_to_num(reals), low, high), one_hots]), strayed.any(0)

    def _worst_return(self) -> Array:
        """The lowest discounted return that the logged rewards allow, so that leaving the data is never a prize."""
        survey, discount = self.ensemble.survey, self.discount
        steps = 1 / (1 - discount) if discount < 1 else self.horizon  # the critic looks past the horizon
        can_end = self.ensemble.models.terminates or self.rules.termination_fn
        return jnp.minimum(survey.worst_step * steps, jnp.minimum(survey.worst_ending, 0) if can_end else jnp.inf)
