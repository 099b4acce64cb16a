"""DreamerV3's update, for any `WorldModel`: fit it on replay, imagine, and train the actor-critic and optimism."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from reverie.core.distributions import TwoHot
from reverie.core.layers import Head, constant, first_products, with_value
from reverie.core.loops import summed_gradients
from reverie.core.optimisers import laprop
from reverie.core.returns import ReturnRange, lambda_returns
from reverie.core.sharding import by_row, shared_out
from reverie.core.trees import host_zeros
from reverie.online.agent import Agent
from reverie.online.algorithm import Metrics, ReplayPlan, Scalar
from reverie.online.behaviour import Pull, actor_loss
from reverie.online.config import LearnerConfig, OptimismConfig
from reverie.online.controller import LatentController
from reverie.online.curiosity import Curiosity, Findings, Imagined, Replayed
from reverie.online.imagination import Rollout, empty_workspace, imagine
from reverie.online.optimism import Lean, optimistic_terms
from reverie.online.replay import Notes, Places, Replay, Sequences


class TrainState(NamedTuple):
    agent: Agent
    slow_critic: Head
    return_range: ReturnRange
    optimiser: optax.OptState
    curiosity: Curiosity | None
    workspace: Any = None
    """The latest imagined states and appraisals. They are never read or saved. The next rollout overwrites them,
    which on a CPU spares it some ten thousand page faults."""


class Report(NamedTuple):
    """What an update found, besides its gradient."""

    states: Any
    """The posterior state at each replayed step."""
    rollout: Rollout
    return_range: ReturnRange
    findings: Findings
    metrics: Metrics


@dataclass(frozen=True)
class Learner:
    config: LearnerConfig
    optimism: OptimismConfig

    @property
    def plan(self) -> ReplayPlan:
        return ReplayPlan(self.config.sequence_length, self.config.batch_steps, online_queue=True, random_start=False)

    @property
    def optimiser(self) -> optax.GradientTransformation:
        return laprop(self.config.learning_rate, self.config.warmup_updates, self.config.gradient_clip)

    def initial_state(self, agent: Agent) -> TrainState:
        """On the host, where it costs no compilation. Every optimiser statistic starts at zero."""
        config, statistics = self.config, host_zeros(self.optimiser.init, agent)
        starts = config.batch_size * min(config.sequence_length, config.imagination_starts or config.sequence_length)
        workspace = empty_workspace(agent, config, starts)
        slow_critic, return_range = jax.tree.map(np.copy, agent.critic), ReturnRange(constant(0), constant(0))
        features = agent.critic.trunk.layers[0].linear.kernel.shape[1]
        curiosity = Curiosity.initial(agent.task.observations, features) if self.optimism.on_reward else None
        return TrainState(agent, slow_critic, return_range, statistics, curiosity, workspace)

    def controller(self, state: TrainState) -> LatentController:
        return state.agent.controller()

    def sample(self, replay: Replay, rng: np.random.Generator) -> tuple[Sequences, Places]:
        return replay.sample(self.config.batch_size, rng)

    def update(
        self, state: TrainState, batch: Sequences, lean: Lean, progress: Scalar, key: PRNGKeyArray
    ) -> tuple[TrainState, Notes, Metrics]:
        gradients, report = self.gradients(state, batch, lean, key)
        changes, statistics = self.optimiser.update(gradients, state.optimiser, state.agent)
        agent = optax.tree.add_scale(state.agent, 1 - self.config.learning_rate_decay * progress, changes)
        slow_critic = optax.incremental_update(agent.critic, state.slow_critic, self.config.slow_critic_rate)
        memory = state.agent.model.memory(report.states)
        memory = {name: x.reshape(*batch.steps.reward.shape, *x.shape[1:]) for name, x in memory.items()}
        metrics = {**report.metrics, "gradient_norm": optax.tree.norm(gradients)}
        curiosity, workspace = report.findings.curiosity, report.rollout[:2]
        state = TrainState(agent, slow_critic, report.return_range, statistics, curiosity, workspace)
        return state, Notes(memory, report.findings.novelty), metrics

    def gradients(self, state: TrainState, batch: Sequences, lean: Lean, key: PRNGKeyArray) -> tuple[Agent, Report]:
        """The gradient of the sum of all losses."""
        differentiated = jax.value_and_grad(self._replay_loss, has_aux=True)
        (replay_loss, (states, rollout, metrics)), gradients = differentiated(state.agent, state, batch, key)
        return_range = state.return_range.updated(rollout.target)
        findings, features = Findings(), state.agent.model.features
        if state.curiosity:
            dream = Imagined(rollout.state, rollout.final, features, rollout.discount, rollout.weight, return_range)
            real = Replayed(batch.steps, features(states), state.agent.task.observations)
            findings = state.curiosity.updated(real, dream, lean.beta)

        def step_loss(agent: Agent, row: tuple[Array, Rollout, Pull | None]) -> tuple[Scalar, Metrics]:
            time, step, pull = row
            step = step._replace(final=rollout.state_after(time))
            return self._imagined_loss(agent, step, pull, return_range.scale, lean)

        rows = jnp.arange(self.config.imagination_horizon), rollout._replace(final=None), findings.pull
        imagined, more = summed_gradients(step_loss, state.agent, rows)
        gradients = optax.tree.add(gradients, imagined)
        metrics |= {**more, **findings.metrics}
        metrics["loss/total"] += replay_loss
        metrics["imagined/return_scale"] = return_range.scale
        return gradients, Report(states, rollout, return_range, findings, metrics)

    def _replay_loss(
        self, agent: Agent, state: TrainState, batch: Sequences, key: PRNGKeyArray
    ) -> tuple[Scalar, tuple[Any, Rollout, Metrics]]:
        """The world model's loss, and the critic's on replayed steps, which trains the world model too."""
        config = self.config
        fit_key, imagination_key = jax.random.split(key)
        fit = agent.model.fit(batch, fit_key)
        steps = jax.tree.map(lambda x: x[-(config.imagination_starts or len(x)) :], batch.steps)
        starts = shared_out(jax.tree.map(lambda x: x[..., -steps.reward.size :], fit.states), -1)
        rollout = imagine(agent, state.slow_critic, starts, state.workspace, config, imagination_key)

        # Real rewards, bootstrapped from the imagined return of each step. The final step has no target.
        imagined_returns = rollout.target[0].reshape(steps.reward.shape)
        discounts, lambdas = config.discount * ~steps.is_terminal, config.return_lambda * ~steps.is_last
        targets = lambda_returns(steps.reward[1:], discounts[1:], imagined_returns[1:], lambdas[1:]).ravel()
        features = agent.model.features(starts)
        (product,) = first_products([agent.critic.trunk], features)
        logits = agent.critic(features, with_value(product, rollout.appraisal.critic_product[0]))
        losses = TwoHot(logits[:, : targets.size]).loss(targets, rollout.appraisal.slow_value[0, : targets.size])
        value_loss = jnp.mean(losses * ~steps.is_last[:-1].ravel())

        metrics = {**fit.metrics, "loss/replay_value": value_loss}
        if agent.actor.masks:
            observations = by_row(steps.observation)
            metrics["loss/mask"] = agent.actor.masks.loss(
                features, agent.task.observations.allowed(observations)
            ).mean()
        loss = fit.loss + config.replay_value_weight * value_loss + metrics.get("loss/mask", 0)
        return loss, (fit.states, rollout, metrics)

    def _imagined_loss(
        self, agent: Agent, step: Rollout, pull: Pull | None, scale: Scalar, lean: Lean
    ) -> tuple[Scalar, Metrics]:
        """One imagined step's share of the actor's, the critic's and the optimistic loss."""
        seen, features = step.appraisal, agent.model.features(step.state)
        advantage = (step.target - seen.value) / scale
        # The rollout has already computed these products, so only their gradients are paid for here.
        products = first_products([agent.actor.trunk, agent.critic.trunk], features)
        actor_product, critic_product = map(
            with_value, products, (seen.actor_product, seen.critic_product), strict=True
        )
        policy = agent.actor(features, actor_product)
        losses = {
            "loss/actor": actor_loss(advantage, policy, step.action, self.config.actor_entropy, pull),
            "loss/critic": TwoHot(agent.critic(features, critic_product)).loss(step.target, seen.slow_value),
        }
        if self.optimism.on_dynamics:
            transition = agent.model.transition(step.state, step.action, step.final, self.optimism.reach)
            losses |= optimistic_terms(advantage, *transition, lean)

        metrics = {name: jnp.mean(step.weight * loss) for name, loss in losses.items()}
        total = jnp.stack(list(metrics.values())).sum()
        metrics["loss/total"] = total
        metrics["imagined/reward"], metrics["imagined/return"] = seen.reward.mean(), step.target.mean()
        metrics["imagined/action_entropy"] = policy.entropy().mean()
        return total / self.config.imagination_horizon, metrics
