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
from reverie.offline.examples import lag
from reverie.offline.rules import Rules
from reverie.offline.support import Support, hazard
from reverie.ppo.simulator import Outcome


class Episodes(NamedTuple):
    observation: Float[Array, "features batch"]
    past: Float[Array, "lags batch"]
    """What the models see of earlier steps. It is empty unless they have a history."""
    memory: Float[Array, "hidden batch"]
    """The clone's, if there is a `Support`."""
    elapsed: Int[Array, " batch"]
    is_whole: Bool[Array, " batch"]
    """Whether the episode began as a real one does, so that its return can be compared with the logs'."""


class Step(NamedTuple):
    episodes: Episodes
    """After it."""
    reward: PerExample
    ending: PerExample
    """The chance of termination."""
    strayed: Bool[Array, " batch"]
    """Whether it left the logged range, or the domain of a reward function."""
    strain: PerExample
    """As for `Support`, and 0 without one."""

    @property
    def unsupported(self) -> Bool[Array, " batch"]:
        return self.strayed | (self.strain > 1)


class ModelState(NamedTuple):
    episodes: Episodes
    levels: Int[Array, " batch"]
    curriculum: Curriculum


class Info(NamedTuple):
    level: Int[Array, "*time batch"]
    is_whole: Bool[Array, "*time batch"]
    out_of_range: Bool[Array, "*time batch"]
    unsupported: Bool[Array, "*time batch"]
    memory: Float[Array, "*time hidden batch"]
    """The clone's, once it has seen the observation that was acted on."""


class ModelSimulator(eqx.Module):
    ensemble: Ensemble
    curriculum: Curriculum
    """As it is before training."""
    config: SimulationConfig = eqx.field(static=True)
    discount: float = eqx.field(static=True)
    rules: Rules = eqx.field(static=True)
    staggered: bool = eqx.field(static=True, default=True)
    """Cut the first episodes short at random, so that they do not all pass through the same phases together."""
    support: Support | None = None
    caution: float = eqx.field(static=True, default=0.0)
    noise_share: float = 1.0
    """Of the noise "matched"."""

    @property
    def horizon(self) -> int:
        assert self.config.horizon
        return self.config.horizon

    def reset(self, batch: int, key: PRNGKeyArray) -> tuple[ModelState, Activations]:
        start_key, level_key, clock_key = jax.random.split(key, 3)
        episodes = self.started(batch, start_key)
        if self.staggered:
            elapsed = jax.random.randint(clock_key, (batch,), 0, self.horizon)
            episodes = episodes._replace(elapsed=elapsed, is_whole=episodes.is_whole & (elapsed == 0))
        curriculum, levels = self.curriculum.choose(jnp.zeros(batch, int), jnp.ones(batch, bool), level_key)
        return ModelState(episodes, levels, curriculum), episodes.observation

    def step(
        self, state: ModelState, action: Activations, key: PRNGKeyArray
    ) -> tuple[ModelState, Outcome, Activations]:
        model_key, ending_key, start_key, level_key = jax.random.split(key, 4)
        step = self.predicted(state.episodes, jnp.clip(action, -1, 1), state.levels, model_key)
        ending, doubt = jax.random.uniform(ending_key, (2, len(step.reward)))
        lost = (step.strayed & (self.config.out_of_range == "end")) | (doubt < self.caution * hazard(step.strain))
        # The critic looks past the horizon.
        worst = self.worst_return(1 / (1 - self.discount) if self.discount < 1 else self.horizon)
        episodes, reward, terminated = step.episodes, jnp.where(lost, worst, step.reward), lost | (ending < step.ending)

        truncated = (episodes.elapsed >= self.horizon) & ~terminated
        info = Info(state.levels, episodes.is_whole, step.strayed, step.unsupported, episodes.memory)
        outcome = Outcome(episodes.observation, reward, terminated, truncated, info)
        fresh = self.started(len(reward), start_key)
        episodes = jax.tree.map(lambda new, old: jnp.where(outcome.is_last, new, old), fresh, episodes)
        curriculum, levels = state.curriculum.choose(state.levels, outcome.is_last, level_key)
        return ModelState(episodes, levels, curriculum), outcome, episodes.observation

    def predicted(self, episodes: Episodes, action: Activations, levels: Array, key: PRNGKeyArray) -> Step:
        rules, before = self.rules, episodes.observation
        predictions = self.ensemble.predict(jnp.concatenate([before, action, episodes.past]))
        observation, reward, ending = self._sampled(before, predictions, levels, key)
        if rules.reward_fn:
            reward = rules.apply(rules.reward_fn, before, action, observation).astype(float)
        if rules.termination_fn:
            ending = rules.apply(rules.termination_fn, before, action, observation).astype(bool).astype(float)
        observation, strayed = self._confined(observation)  # only now, or a rule's threshold could lie out of reach
        strayed |= ~jnp.isfinite(reward)
        reward = jnp.where(jnp.isfinite(reward), reward, self.ensemble.survey.worst_step)
        strain = jnp.zeros_like(reward)
        if self.support:
            memory, strain = self.support.strain(episodes.memory, before, action, predictions)
            episodes = episodes._replace(memory=memory)
        return Step(self.moved(episodes, action, observation), reward, ending, strayed, strain)

    def moved(self, episodes: Episodes, action: Activations, observation: Activations) -> Episodes:
        latest = lag(episodes.observation, action, observation, self.rules.observations.layout.real_width)
        past = jnp.concatenate([latest, episodes.past])[: len(episodes.past)]
        return episodes._replace(observation=observation, past=past, elapsed=episodes.elapsed + 1)

    def started(self, batch: int, key: PRNGKeyArray) -> Episodes:
        survey = self.ensemble.survey
        draw_key, rule_key = jax.random.split(key)
        kind, row = jax.random.uniform(draw_key, (2, batch))
        starts, states = (
            jnp.asarray(table)[(row * len(table)).astype(int)].T for table in (survey.starts, survey.states)
        )
        starts = self.rules.starts(batch, rule_key) if self.rules.start_fn else starts
        is_whole, (states, past) = kind >= self.config.logged_starts, jnp.split(states, [len(starts)])
        memory = self.support.clone.initial_state(batch).latent if self.support else jnp.zeros((0, batch))
        return Episodes(jnp.where(is_whole, starts, states), past * ~is_whole, memory, jnp.zeros(batch, int), is_whole)

    def worst_return(self, steps: Array | float) -> Array:
        """The lowest that the logged rewards allow over so many steps, so that leaving the data is never a prize."""
        survey, can_end = self.ensemble.survey, self.ensemble.models.terminates or self.rules.termination_fn
        return jnp.minimum(survey.worst_step * steps, jnp.minimum(survey.worst_ending, 0) if can_end else jnp.inf)

    def best_return(self, steps: Array | float) -> Array:
        """The highest likewise. The last step may be an ending, and pay as no other does."""
        survey = self.ensemble.survey
        return jnp.maximum(0, survey.best_step * (steps - 1)) + survey.rewards[1]

    def _sampled(
        self, observation: Activations, predictions: Prediction, levels: Array, key: PRNGKeyArray
    ) -> tuple[Activations, PerExample, PerExample]:
        """Each episode's own model's next observation, reward and chance of termination."""
        ensemble, layout = self.ensemble, self.rules.observations.layout
        noise_key, class_key = jax.random.split(key)

        def own(x: Array) -> Array:
            is_own = jnp.arange(ensemble.size).reshape(-1, *[1] * (x.ndim - 1)) == levels
            return jnp.where(is_own, x, 0).sum(0)

        prediction: Prediction = jax.tree.map(own, predictions)
        spreads = jnp.sqrt(own(ensemble.errors.scaled[..., None])) * prediction.spreads
        if self.config.noise == "shared":
            spreads = jnp.sqrt(own(ensemble.errors.squared.mean(1, keepdims=True)))
        share = {"matched": self.noise_share, "none": 0}.get(self.config.noise, 1)
        noise = share * spreads * jax.random.normal(noise_key, prediction.reals.shape)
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
