import math
from functools import cache, cached_property

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tiny import NO_LEAN, TINY, learner_and_state, random_batch, task_for

from reverie import ReverieError
from reverie.core.distributions import Categorical, TwoHot
from reverie.core.layouts import ActionLayout, ObservationLayout
from reverie.core.trees import named_arrays
from reverie.envs.stream import Step
from reverie.online.agent import Agent
from reverie.online.config import OptimismConfig
from reverie.online.learner import Learner
from reverie.online.optimism import Lean, alpha_schedule
from reverie.online.presets import resolve
from reverie.online.replay import Sequences
from reverie.online.storm.learner import Batch
from reverie.online.world_model import Fit, Outcome

KEY = jax.random.key(0)
STATES, ACTIONS, DISCOUNT, HORIZON = 3, 2, 0.9, TINY["imagination_horizon"]
REWARDS = np.array([0.0, -0.5, 1.0], np.float32)


class Tabular(eqx.Module):
    """An MDP with softmax transitions as a world model. States are one-hot, and every rollout starts in state 0."""

    logits: jax.Array  # [state, action, next state]

    def initial_state(self, batch):
        return jnp.zeros((STATES, batch)).at[0].set(1)

    def features(self, state):
        return state

    def fit(self, batch, key):
        return Fit(jnp.zeros(()), self.initial_state(batch.steps.reward.size), {})

    def next_state(self, state, action):
        return Categorical(jnp.einsum("san,sb,ab->nb", self.logits, state, action), STATES)

    def imagine(self, state, action, key):
        return self.next_state(state, action).sample(key)

    def outcome(self, state):
        return Outcome(REWARDS @ state, jnp.full(state.shape[-1], DISCOUNT))

    def transition(self, state, action, next_state, reach):
        distribution = self.next_state(state, action)
        return distribution.log_prob(next_state), distribution.entropy()


def with_random_output(head, rng):
    """A two-hot head starts at zero. Make it depend on its input, within the three middle bins."""
    bias = np.where(abs(np.arange(41) - 20) <= 1, 0, -80).astype(np.float32)
    kernel = rng.standard_normal(head.out.kernel.shape, np.float32)
    return eqx.tree_at(lambda head: (head.out.kernel, head.out.bias), head, (kernel, bias))


def tabular_gradient(alpha, eta, with_critic):
    """The agent, and the gradient that the learner gives its transition logits from 200,000 rollouts."""
    rng = np.random.default_rng(0)
    config = resolve(TINY | {"return_lambda": 1.0, "eta": eta})
    model = Tabular(rng.standard_normal((STATES, ACTIONS, STATES), np.float32))
    agent = Agent(model, task_for(config, ObservationLayout(), ActionLayout(classes=(ACTIONS,))), config.learner, rng)
    agent = eqx.tree_at(lambda agent: agent.actor.logits.kernel, agent, replace_fn=lambda kernel: 100 * kernel)
    if with_critic:
        agent = eqx.tree_at(lambda agent: agent.critic, agent, with_random_output(agent.critic, rng))
    learner, never = Learner(config.learner, config.optimism), np.zeros((8, 25_000), bool)
    batch = Sequences(Step({}, never.astype(np.float32), never, never, never), None, {})
    gradients, report = jax.jit(learner.gradients)(learner.initial_state(agent), batch, Lean(alpha, eta), KEY)
    assert report.return_range.scale == 1
    return agent, gradients.model.logits


def state_distributions(logits, policy):
    transitions = jnp.einsum("as,san->sn", policy, jax.nn.softmax(logits))
    return [jnp.linalg.matrix_power(transitions, t)[0] for t in range(HORIZON + 1)]


@pytest.mark.parametrize("with_critic", [False, True])
def test_the_gradient_is_that_of_the_expected_return(with_critic):
    """Eq. 5: the estimator's expectation is ∇J, whatever the baseline. J ends with the critic's value."""
    agent, gradient = tabular_gradient(alpha=1.0, eta=0.0, with_critic=with_critic)
    policy, values = agent.actor(jnp.eye(STATES)).parts[0].probs[0], TwoHot(agent.critic(jnp.eye(STATES))).mean()
    assert (np.ptp(values) > 0.5) == with_critic

    def expected_return(logits):
        visits = state_distributions(logits, policy)
        rewards = sum(DISCOUNT**t * visits[t + 1] @ REWARDS for t in range(HORIZON))
        return rewards + DISCOUNT**HORIZON * visits[HORIZON] @ values

    exact = jax.grad(expected_return)(agent.model.logits)
    # The loss is a mean over the horizon, and its weights include the start state's discount.
    np.testing.assert_allclose(-gradient * HORIZON / DISCOUNT, exact, atol=0.02 * np.abs(exact).max())


def test_the_entropy_term_raises_the_entropy_of_visited_transitions():
    agent, gradient = tabular_gradient(alpha=0.0, eta=0.5, with_critic=False)
    policy = agent.actor(jnp.eye(STATES)).parts[0].probs[0]
    visits = state_distributions(agent.model.logits, policy)
    occupancy = sum(DISCOUNT ** (t + 1) * visits[t] for t in range(HORIZON))[:, None] * policy.T / HORIZON

    def entropy(logits):
        return -jnp.sum(occupancy[..., None] * jax.nn.softmax(logits) * jax.nn.log_softmax(logits))

    exact = -0.5 * jax.grad(entropy)(agent.model.logits)
    np.testing.assert_allclose(gradient, exact, atol=0.02 * np.abs(exact).max())


class Subject:
    """An agent that prefers some latents to others, and its optimistic gradient."""

    def __init__(self, agent, **options):
        self.learner, state = learner_and_state(agent=agent, eta=0.0, **options)

        def judge(state):
            return state.agent.behaviour.critic if agent == "storm" else state.agent.model.reward

        self.state = eqx.tree_at(judge, state, with_random_output(judge(state), np.random.default_rng(2)))
        self.batch = random_batch(32)
        if agent == "storm":  # its other heads read h, which optimism moves with no regard to that
            judge(state).layers[0].kernel[:, 12:] = 0
            state.agent.model.reward.out.kernel[:] = state.agent.model.termination.out.kernel[:] = 0
            state.agent.model.termination.out.bias[:] = -5
            self.batch = Batch(self.batch, jax.tree.map(lambda x: x[:4], random_batch(256)._replace(memory={})))
        self.update = jax.jit(self.learner.update)

    def leaned(self, state, key, rate):
        """The model after a plain gradient step on the optimistic loss alone."""
        return jax.tree.map(
            lambda w, g: np.asarray(w) - rate * np.asarray(g), state.agent.model, self.gradient(state, key)
        )

    def gradient(self, state, key):
        """What α adds to the world model's gradient."""
        return optax.tree.sub(*(self._gradient(state, alpha, key) for alpha in (1.0, 0.0)))

    @cached_property
    def _gradient(self):
        def gradient(state, alpha, key):
            if not isinstance(self.batch, Batch):
                return self.learner.gradients(state, self.batch, Lean(alpha, self.learner.optimism.eta), key)[0].model
            pending = self.learner.imagined_gradients(
                state, self.batch.contexts, Lean(alpha, self.learner.optimism.eta), key
            )[1]
            return eqx.tree_at(self.learner.reached, optax.tree.zeros_like(state.agent.model), pending)

        return jax.jit(gradient)


subject = cache(Subject)
MOVED = {
    ("dreamer", "head"): ("rssm/prior/",),
    ("dreamer", "transition"): ("rssm/prior/", "rssm/core/"),
    ("storm", "head"): ("prior/",),
    ("storm", "transition"): ("prior/", "transformer/"),
}
both_agents_and_reaches = pytest.mark.parametrize(("agent", "reach"), MOVED)


def after_two_updates(case, alpha):
    state = case.state
    for key in jax.random.split(KEY):
        state, _, metrics = case.update(state, case.batch, Lean(alpha, case.learner.optimism.eta), 0.0, key)
    return named_arrays(state.agent), metrics


@both_agents_and_reaches
def test_each_reach_moves_exactly_its_parameters(agent, reach):
    case = subject(agent, reach=reach)
    gradient = named_arrays(case.gradient(case.state, KEY))
    moved = {name for name in gradient if name.startswith(MOVED[agent, reach])}
    assert {name for name in gradient if gradient[name].any()} == moved


@both_agents_and_reaches
def test_optimism_raises_the_imagined_return_of_a_fixed_policy(agent, reach):
    case = subject(agent, reach=reach)

    def imagined_return(state):
        return float(case.update(state, case.batch, NO_LEAN, 0.0, jax.random.key(999))[2]["imagined/return"])

    def descend(rate):
        state = case.state
        for key in jax.random.split(KEY, 30):
            state = eqx.tree_at(lambda state: state.agent.model, state, case.leaned(state, key, rate))
        return state

    before = imagined_return(case.state)
    assert imagined_return(descend(3.0)) > before + 0.05
    assert imagined_return(descend(-3.0)) < before - 0.05


@both_agents_and_reaches
def test_zero_weights_give_the_plain_agent_and_others_do_not(agent, reach):
    plain, plain_metrics = after_two_updates(subject(agent, optimism="none"), 0.0)
    (zeroed, metrics), (leaning, _) = (after_two_updates(subject(agent, reach=reach), alpha) for alpha in (0.0, 100.0))
    for name in plain:
        np.testing.assert_allclose(zeroed[name], plain[name], rtol=0, atol=2e-5)
    assert max(np.abs(leaning[name] - plain[name]).max() for name in plain if "prior" in name) > 2e-4
    assert metrics.keys() - plain_metrics.keys() >= {"optimism/advantage_term", "optimism/entropy_term"}


@pytest.mark.parametrize(
    ("name", "factor"),
    [("constant", 1), ("inverse-sqrt", 0.1), ("logarithmic", 1 / math.log(math.e + 100)), ("linear", 0.75)],
)
def test_schedules(name, factor):
    alpha = alpha_schedule(OptimismConfig(alpha=0.5, alpha_schedule=name), budget=400)
    assert alpha(0) == 0.5
    assert alpha(100) == pytest.approx(0.5 * factor)


def test_a_custom_schedule_must_give_a_weight():
    alpha = alpha_schedule(OptimismConfig(alpha_schedule="custom"), 400, lambda steps: 1 - steps / 10)
    assert alpha(5) == 0.5
    with pytest.raises(ReverieError, match=r"alpha_schedule\(20\)"):
        alpha(20)
