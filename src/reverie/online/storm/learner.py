"""One update of STORM: a step of the world model, imagination with its new weights, and a step of the actor-critic."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from reverie.core.distributions import SymlogTwoHot
from reverie.core.layers import by_column, constant, product, with_value
from reverie.core.loops import summed_gradients
from reverie.core.returns import ReturnRange, lambda_returns, largest
from reverie.core.trees import host_zeros
from reverie.online.algorithm import Metrics, ReplayPlan, Scalar
from reverie.online.behaviour import Pull, actor_loss
from reverie.online.config import OptimismConfig
from reverie.online.curiosity import Curiosity, Findings, Imagined, Replayed
from reverie.online.optimism import Lean, optimistic_terms
from reverie.online.replay import Notes, Places, Replay, Sequences
from reverie.online.storm.agent import ActorCritic, HistoryController, StormAgent
from reverie.online.storm.config import StormLearnerConfig
from reverie.online.storm.imagination import Dream, Rollout, first_kernel, imagine
from reverie.online.storm.layers import Head
from reverie.online.storm.model import NormStatistics, Storm

NORM_RATE = 0.1


class Batch(NamedTuple):
    windows: Sequences
    contexts: Sequences


class StormState(NamedTuple):
    agent: StormAgent
    statistics: NormStatistics
    slow_critic: Head
    return_range: ReturnRange
    optimisers: tuple[optax.OptState, optax.OptState]
    optimistic_gradient: Any
    """That of the latest rollout, for the weights that `reached` picks. It joins the world model's next step, which
    starts from the very weights that imagined the rollout."""
    curiosity: Curiosity | None
    workspace: None = None


class Targets(NamedTuple):
    returns: Float[Array, "*time batch"]
    slow_returns: Float[Array, "*time batch"]
    advantages: Float[Array, "*time batch"]
    weights: Float[Array, "*time batch"]


class Report(NamedTuple):
    """What imagination found, besides its gradients."""

    dream: Dream
    targets: Targets
    return_range: ReturnRange
    findings: Findings
    metrics: Metrics


@dataclass(frozen=True)
class StormLearner:
    config: StormLearnerConfig
    optimism: OptimismConfig

    @property
    def plan(self) -> ReplayPlan:
        """A window needs the step after its last, which holds that step's reward."""
        config = self.config
        items = max(1, config.batch_steps - config.sequence_length)
        return ReplayPlan(config.sequence_length + 1, items, online_queue=False, random_start=True)

    @property
    def optimisers(self) -> tuple[optax.GradientTransformation, ...]:
        return (
            optax.chain(optax.clip_by_global_norm(1000), optax.adam(self.config.learning_rate)),
            optax.chain(optax.clip_by_global_norm(100), optax.adam(self.config.actor_critic_learning_rate, eps=1e-5)),
        )

    def reached(self, model: Storm) -> tuple[Any, ...]:
        """The weights that optimism moves."""
        if not self.optimism.on_dynamics:
            return ()
        return (model.prior, model.transformer) if self.optimism.reach == "transition" else (model.prior,)

    def initial_state(self, agent: StormAgent) -> StormState:
        moments: Any = tuple(
            host_zeros(optimiser.init, part) for optimiser, part in zip(self.optimisers, agent, strict=True)
        )
        slow_critic, return_range = jax.tree.map(np.copy, agent.behaviour.critic), ReturnRange(constant(0), constant(0))
        pending = host_zeros(self.reached, agent.model)
        features = agent.behaviour.critic.layers[0].kernel.shape[1]
        curiosity = Curiosity.initial(agent.model.task.observations, features) if self.optimism.on_reward else None
        statistics = agent.model.initial_statistics()
        return StormState(agent, statistics, slow_critic, return_range, moments, pending, curiosity)

    def controller(self, state: StormState) -> HistoryController:
        return state.agent.controller(state.statistics)

    def sample(self, replay: Replay, rng: np.random.Generator) -> tuple[Batch, Places]:
        windows, places = replay.sample(self.config.batch_size, rng)
        contexts, _ = replay.sample(self.config.imagination_batch, rng, self.config.imagination_context + 1)
        return Batch(windows, contexts), places

    def update(
        self, state: StormState, batch: Batch, lean: Lean, progress: Scalar, key: PRNGKeyArray
    ) -> tuple[StormState, Notes, Metrics]:
        (model, behaviour), (fit_key, dream_key) = state.agent, jax.random.split(key)

        def stepped(index: int, weights: Any, gradients: Any) -> tuple[Any, optax.OptState]:
            changes, moments = self.optimisers[index].update(gradients, state.optimisers[index])
            return optax.tree.add_scale(weights, 1 - self.config.learning_rate_decay * progress, changes), moments

        gradients, (measured, features, metrics) = jax.grad(Storm.fit, has_aux=True)(model, batch.windows, fit_key)
        gradients = eqx.tree_at(
            self.reached, gradients, optax.tree.add(self.reached(gradients), state.optimistic_gradient)
        )
        model, model_moments = stepped(0, model, gradients)
        statistics = optax.incremental_update(measured, state.statistics, NORM_RATE)
        metrics["gradient_norm"] = optax.tree.norm(gradients)

        state = state._replace(agent=StormAgent(model, behaviour), statistics=statistics)
        last_trained = jnp.maximum(0, model.positions(batch.windows.steps.is_first).max() - 1)
        real = Replayed(jax.tree.map(lambda x: x[1:-1], batch.windows.steps), features, model.task.observations)
        gradients, pending, report = self.imagined_gradients(state, batch.contexts, lean, dream_key, last_trained, real)
        behaviour, moments = stepped(1, behaviour, gradients)
        slow_critic = optax.incremental_update(behaviour.critic, state.slow_critic, self.config.slow_critic_rate)
        metrics |= report.metrics | {"actor_critic_gradient_norm": optax.tree.norm(gradients)}
        agent, optimisers, found = StormAgent(model, behaviour), (model_moments, moments), report.findings
        state = StormState(agent, statistics, slow_critic, report.return_range, optimisers, pending, found.curiosity)
        return state, Notes({}, found.novelty), metrics

    def imagined_gradients(
        self,
        state: StormState,
        contexts: Sequences,
        lean: Lean,
        key: PRNGKeyArray,
        last_trained: Array | None = None,
        real: Replayed | None = None,
    ) -> tuple[ActorCritic, tuple[Any, ...], Report]:
        """The gradient of the actor-critic's loss, and that of the optimistic loss."""
        model, behaviour = state.agent
        dream = imagine(state.agent, state.statistics, state.slow_critic, contexts, self.config, key, last_trained)
        seen = dream.rollout.appraisal
        returns = self._returns(dream.rollout, seen.value, dream.final.value)
        slow_returns = self._returns(dream.rollout, seen.slow_value, dream.final.slow_value)
        return_range = state.return_range.towards(*ranked_range(returns))
        targets = Targets(returns, slow_returns, (returns - seen.value) / return_range.scale, dream.weights)
        findings, rollout = Findings(), dream.rollout
        if state.curiosity and real:
            final, discounts = jax.tree.map(lambda x: x[-1], rollout.next_state), self.config.discount * rollout.goes_on
            imagined = Imagined(rollout.state, final, attrgetter("features"), discounts, dream.weights, return_range)
            findings = state.curiosity.updated(real, imagined, lean.beta)

        gradients, metrics = summed_gradients(
            lambda weights, row: self._behaviour_loss(weights, *row), behaviour, (rollout, targets, findings.pull)
        )
        metrics |= findings.metrics
        metrics |= {"imagined/reward": dream.rollout.reward.mean(), "imagined/return": returns.mean()}
        metrics["imagined/return_scale"] = return_range.scale
        if behaviour.actor.masks:
            metrics["loss/mask"], more = jax.value_and_grad(self._mask_loss)(behaviour, model, dream, contexts)
            gradients = optax.tree.add(gradients, more)
        optimistic = self.reached(model)
        if optimistic:
            optimistic, terms = jax.grad(self._optimistic_loss, has_aux=True)(optimistic, model, dream, targets, lean)
            metrics |= terms | {"optimism/gradient_norm": optax.tree.norm(optimistic)}
        return gradients, optimistic, Report(dream, targets, return_range, findings, metrics)

    def _returns(self, rollout: Rollout, values: Array, final: Array) -> Array:
        mixed_in = jnp.concatenate([values[1:], final[None]]) if self.config.textbook_return else values
        discounts = self.config.discount * rollout.goes_on
        return lambda_returns(rollout.reward, discounts, mixed_in, self.config.return_lambda, final)

    def _behaviour_loss(
        self, behaviour: ActorCritic, step: Rollout, targets: Targets, pull: Pull | None
    ) -> tuple[Scalar, Metrics]:
        """One imagined step's share of the loss."""
        (actor, critic), seen, features = behaviour, step.appraisal, step.state.features
        # The rollout has already computed these products, so only their gradients are paid for here.
        products = jnp.split(product(first_kernel([actor.head, critic]), features), 2)
        known = list(map(with_value, products, (seen.actor_product, seen.critic_product), strict=True))
        policy = actor(features, known[0])
        losses = {
            "loss/actor": actor_loss(targets.advantages, policy, step.action, self.config.actor_entropy, pull),
            "loss/critic": SymlogTwoHot(critic(features, known[1])).loss(targets.returns, targets.slow_returns),
        }
        metrics = {name: jnp.mean(targets.weights * loss) for name, loss in losses.items()}
        total = (metrics["loss/actor"] + metrics["loss/critic"]) / self.config.imagination_horizon
        return total, metrics | {"imagined/action_entropy": policy.entropy().mean()}

    def _mask_loss(self, behaviour: ActorCritic, model: Storm, dream: Dream, contexts: Sequences) -> Scalar:
        """A rollout starts where its context ends, so the real mask of its first state is known."""
        start, seen = jax.tree.map(lambda x: x[0], dream.rollout.state), contexts.steps.observation
        assert behaviour.actor.masks
        allowed = model.task.observations.allowed(jax.tree.map(lambda x: x[-1], seen))
        return behaviour.actor.masks.loss(start.features, allowed).mean()

    def _optimistic_loss(
        self, reached: tuple[Any, ...], model: Storm, dream: Dream, targets: Targets, lean: Lean
    ) -> tuple[Scalar, Metrics]:
        model, rollout = eqx.tree_at(self.reached, model, reached), dream.rollout
        h = by_column(rollout.next_state.h)
        if self.optimism.reach == "transition":
            imagined = by_column(rollout.state.z), by_column(rollout.action)
            z, actions = (jnp.hstack(parts) for parts in zip(dream.context, imagined, strict=True))
            h, _ = model.transformer(z, actions, dream.positions, outputs=len(rollout.reward))
        prior = model.distribution(model.prior(h))
        log_probs = prior.log_prob(by_column(rollout.next_state.z))
        terms = optimistic_terms(targets.advantages.ravel(), log_probs, prior.entropy(), lean)
        metrics = {name: jnp.mean(targets.weights.ravel() * term) for name, term in terms.items()}
        return jnp.stack(list(metrics.values())).sum(), metrics


def ranked_range(returns: Array) -> tuple[Array, Array]:
    """The floor(0.05 n)-th and floor(0.95 n)-th smallest of n returns, with no interpolation."""
    low, high = (max(1, int(share * returns.size)) for share in (0.05, 0.95))
    return -largest(-returns, low)[-1], largest(returns, returns.size - high + 1)[-1]
