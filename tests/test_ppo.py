import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reverie.core.layers import by_column
from reverie.core.layouts import ActionLayout, ObservationLayout
from reverie.core.moments import Moments
from reverie.ppo.config import PPOConfig
from reverie.ppo.learner import PPO, Batch
from reverie.ppo.network import RecurrentController
from reverie.ppo.rollout import begin, roll
from reverie.ppo.simulator import Outcome

KEY, LAYOUT = jax.random.key(0), ObservationLayout(reals=(("x", 1),))
CONFIG = PPOConfig(envs=32, rollout_length=7, minibatches=2, recurrent_size=16, width=16, learning_rate=1e-2)


class Recall(eqx.Module):
    """Shows ±1 and then zeros. The last of three steps pays for the action that has that sign."""

    terminal: bool = eqx.field(static=True, default=True)

    def reset(self, batch, key):
        cue = jax.random.rademacher(key, (batch,), float)
        return (cue, jnp.zeros(batch, int)), cue[None]

    def step(self, state, action, key):
        cue, elapsed = state[0], state[1] + 1
        last, (fresh, _), _ = elapsed == 3, *self.reset(len(cue), key)
        choice = jnp.clip(action[0], -1, 1) if len(action) == 1 else action[1] - action[0]
        outcome = Outcome(
            jnp.full((1, len(cue)), 0.0), last * cue * choice, last & self.terminal, last & (not self.terminal)
        )
        return (jnp.where(last, fresh, cue), elapsed % 3), outcome, (last * fresh)[None]


def controller_for(actions):
    return RecurrentController(LAYOUT, actions, CONFIG, np.random.default_rng(0))


@pytest.mark.parametrize("actions", [ActionLayout(reals=1), ActionLayout(classes=(2,))], ids=str)
def test_it_learns_to_remember_across_updates(actions):
    ppo = PPO(CONFIG)
    state, update = ppo.initial_state(controller_for(actions), Recall(), KEY), jax.jit(ppo.update)
    for index in range(60):
        state, report = update(state, Recall(), index / 60, jax.random.fold_in(KEY, index))
    assert report.rollout.episode_return[report.rollout.outcome.is_last].mean() > 0.85


@pytest.fixture(scope="module")
def played():
    controller, simulator = controller_for(ActionLayout(reals=1)), Recall(terminal=False)
    play, _ = roll(controller, simulator, begin(controller, simulator, 4, KEY), 7, KEY)
    return controller, play, roll(controller, simulator, play, 7, jax.random.key(1))[1]


def test_the_loss_replays_the_states_of_the_rollout(played):
    controller, play, rollout = played
    assert rollout.is_first[:, 0].tolist() == [False, False, True, False, False, True, False]
    np.testing.assert_allclose(
        controller.replay(play.hidden, rollout.observation, rollout.is_first), by_column(rollout.hidden), atol=1e-6
    )
    fresh = controller.observe(jnp.zeros_like(play.hidden), rollout.observation[2], rollout.is_first[0])
    np.testing.assert_allclose(rollout.hidden[2], fresh, atol=1e-6)


def test_a_time_limit_bootstraps_from_the_final_observation(played):
    controller, _, rollout = played
    final = controller.observe(rollout.hidden[1], rollout.outcome.observation[1], rollout.is_first[0])
    np.testing.assert_allclose(rollout.final_value[1], controller.value(final), atol=1e-6)
    assert not np.allclose(rollout.final_value[1], rollout.value[2], atol=1e-3)


def test_the_loss_by_hand(played):
    """Every ratio is 1.5, and every value has risen by 0.5. Half of the advantages are 1, and half -1."""
    controller, play, rollout = played
    advantages = jnp.tile(jnp.array([1.0, -1]), (7, 2))
    batch = Batch(
        play.hidden,
        rollout.observation,
        rollout.is_first,
        rollout.action,
        rollout.log_prob - np.log(1.5),
        rollout.value - 0.5,
        advantages,
    )
    total, metrics = PPO(PPOConfig(entropy_weight=0.1)).loss(controller.network, controller, batch)
    actor, critic = -(1.2 - 1.5) / 2, 0.5 * (0.8**2 + 1.5**2) / 2
    assert (metrics["loss/actor"], metrics["loss/critic"]) == pytest.approx((actor, critic), abs=1e-5)
    assert total == pytest.approx(actor + 0.5 * critic - 0.1 * 0.5 * np.log(2 * np.pi * np.e), abs=1e-5)


@given(st.integers(0, 99))
def test_moments_are_those_of_all_columns_so_far(seed):
    x = np.random.default_rng(seed).normal(3, 2, (2, 30)).astype(np.float32)
    moments = Moments.initial(2).updated(x[:, :10]).updated(x[:, 10:])
    np.testing.assert_allclose([moments.mean[:, 0], moments.variance[:, 0]], [x.mean(1), x.var(1)], rtol=1e-3)
