"""Optimism about reward: counts, the weight, and what the bonus may and may not reach."""

from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import QUICK, batch_for, learner_and_state

import reverie
from reverie.core.distributions import action_distribution, bounded_normal
from reverie.core.layouts import ActionLayout, ObservationLayout
from reverie.core.returns import ReturnRange
from reverie.core.trees import named_arrays
from reverie.envs.stream import Step
from reverie.online.balance import LEAST_SHARE_OF_BETA, Rewards
from reverie.online.behaviour import LEAST_ENTROPY_WEIGHT, Pull, actor_loss, saturation
from reverie.online.config import OptimismConfig
from reverie.online.curiosity import DISCOUNT, LAMBDA, Curiosity, Heads, Imagined, Replayed, appraised
from reverie.online.frontier import LEAST_NOVELTY
from reverie.online.optimism import Lean, beta_at
from reverie.online.visits import STEPS_PER_BATCH, Visits

SHAPE, BATCHES = (16, 16), 200
VECTORS, IMAGES = ObservationLayout(reals=(("x", 4),)), ObservationLayout(image=(32, 32, 1))
counted = jax.jit(Visits.counted, static_argnums=(2, 3))


def steps_of(observations, reward=0.0):
    return Step(observations, np.full(SHAPE, reward, np.float32), *np.zeros((3, *SHAPE), bool))


def in_places(places, layout, scale=1.0):
    """Sequence b stays at `places[b]`: one of four entries, or of four pixels, is lit."""
    lit = np.broadcast_to(np.eye(4, dtype=np.float32)[places], (*SHAPE, 4))
    if not layout.image:
        return steps_of({"reals": scale * lit})
    frames = np.zeros((*SHAPE, *layout.image), np.uint8)
    frames[:, :, 5, ::8, 0] = 255 * lit
    return steps_of({"image": frames})


def counts_after(draw, probe, layout=VECTORS):
    visits = Visits.empty(layout)
    for _ in range(BATCHES):
        visits, _ = counted(visits, draw(), layout, 12)
    return np.asarray(counted(visits, probe, layout, 12)[1])


@pytest.mark.parametrize(("layout", "scale"), [(VECTORS, 1.0), (VECTORS, 1e-3), (VECTORS, 1e4), (IMAGES, 1.0)])
def test_counts_follow_the_fair_part_of_replay_over_any_range(layout, scale):
    places = [0] * 9 + [1] * 3 + [2] * 4  # the last four are the frontier's
    counts = counts_after(lambda: in_places(places, layout, scale), in_places([0, 1, 2, 3] * 4, layout, scale), layout)
    np.testing.assert_allclose(counts[0, :4] / (STEPS_PER_BATCH * BATCHES), [0.75, 0.25, 0, 0], atol=1e-3)


def test_a_new_combination_of_familiar_entries_and_a_new_reward_are_novel():
    def corners(*pairs, reward=0.0):
        return steps_of({"reals": np.broadcast_to(np.float32(pairs * 8).repeat(2, 1), (*SHAPE, 4))}, reward)

    seen = corners((0, 1), (1, 0))
    assert counts_after(lambda: seen, corners((0, 1), (1, 1)))[0, :2] == pytest.approx([800, 0], abs=1)
    assert counts_after(lambda: seen, corners((0, 1), (1, 0), reward=0.01)).max() == 0


def test_noise_is_familiar_where_as_many_lasting_states_are_not():
    rng = np.random.default_rng(0)

    def drawn(length):
        return steps_of({"reals": np.broadcast_to(rng.standard_normal((length, 16, 4), np.float32), (*SHAPE, 4))})

    noise, lasting = (counts_after(lambda n=length: drawn(n), drawn(length)) for length in (16, 1))
    assert np.percentile(noise, 10) > 100 > np.percentile(lasting, 90)


def paid(share, size=1.0, last=0.0):
    """The statistics after a batch in which `share` of the steps pay `size`, and the others nothing but the `last`."""
    steps = steps_of({})
    steps.reward[-1, -1] = last
    steps.reward[:, : round(share * SHAPE[1])] = size
    return Rewards.unseen().updated(steps)


@given(st.floats(1e-3, 1e3), st.floats(0.125, 50), st.sampled_from([1 / 16, 1 / 4, 3 / 4]))
def test_the_weight_depends_on_no_scale(scale, spread, share):
    weight = paid(share, scale).share_of_beta(ReturnRange(3 * scale, (3 + spread) * scale))
    assert weight == pytest.approx(min(LEAST_SHARE_OF_BETA + share, 1 / spread), rel=1e-3)


def test_the_weight_returns_as_the_best_reward_becomes_common():
    rewards, returns = paid(1 / 16), ReturnRange(0.0, 0.5)
    assert rewards.share_of_beta(returns) < 0.15
    for _ in range(200):
        rewards = rewards.updated(steps_of({}, 1.0))
    assert rewards.share_of_beta(returns) == 1


@pytest.mark.parametrize(("share", "returns"), [(1 / 16, ReturnRange(0.0, 0.5)), (3 / 4, ReturnRange(0.0, 20.0))])
def test_one_large_penalty_changes_neither_the_weight_nor_the_entropy(share, returns):
    for name in ("share_of_beta", "share_of_entropy"):
        assert getattr(paid(share, last=-100), name)(returns) == getattr(paid(share), name)(returns)


def test_a_cost_does_not_make_a_small_easy_reward_seem_rare():
    assert paid(1 / 4, 0.005, last=-0.4).gain(ReturnRange(0.0, 0.1), beta=4.0) == 1


def test_a_rare_cost_ends_the_search_and_a_common_one_never_does():
    returns, common = ReturnRange(-0.5, 0.0), paid(1 / 2, -1.0)
    assert paid(1 / 16, -1.0).share_of_beta(returns) == pytest.approx(LEAST_SHARE_OF_BETA)
    for _ in range(200):
        common = common.updated(steps_of({}))
    assert common.share_of_beta(returns) == 1


@pytest.mark.parametrize("last", [1.0, 0.0, -100.0])
def test_where_living_is_all_that_pays_a_fall_is_avoided_and_not_sought(last):
    steps, returns = steps_of({}, 1.0), ReturnRange(0.0, 1.0)
    steps.reward[5, 0], steps.terminated[5, 0] = last, True
    steps.reward[6, 1], steps.truncated[6, 1] = 0.5, True  # a time limit that cuts a repeated action short
    rewards = Rewards.unseen().updated(steps)
    assert rewards.share_of_beta(returns) == pytest.approx(LEAST_SHARE_OF_BETA) and rewards.gain(returns, 4.0) == 1
    steps.reward[3, 1] = 0
    rewards = rewards.updated(steps)
    assert rewards.share_of_beta(returns) == 1 and rewards.gain(returns, 4.0) == pytest.approx(1 / 20)


def test_equal_rewards_leave_the_whole_weight_until_an_episode_ends():
    steps, returns = steps_of({}, -1.0), ReturnRange(-60.0, -10.0)
    steps.reward[3, 0], steps.is_first[3, 0] = 0, True
    rewards = Rewards.unseen().updated(steps)
    assert rewards.share_of_beta(returns) == 1
    steps.terminated[5, 0] = True
    assert rewards.updated(steps).share_of_beta(returns) == pytest.approx(1 / 50)


@given(st.floats(1e-3, 1e3), st.floats(0, 50), st.sampled_from([1e-5, 3e-3, 2e-2]))
def test_entropy_gives_way_only_while_returns_lie_less_than_a_reward_apart(scale, spread, entropy_weight):
    policy = action_distribution(ActionLayout(classes=(4,)), None, jnp.zeros((4, 1)), None)
    returns, nothing = ReturnRange(0.0, spread * scale), jnp.zeros(1)
    pull = Pull(nothing, 0.0, paid(1 / 16, scale).share_of_entropy(returns), 1.0)
    weight = -actor_loss(nothing, policy, jnp.eye(4, 1), entropy_weight, pull)[0] / np.log(4)
    assert weight == pytest.approx(min(entropy_weight, max(LEAST_ENTROPY_WEIGHT, spread * entropy_weight)), rel=1e-3)
    assert paid(0).share_of_entropy(returns) == 1


@given(st.floats(1e-3, 0.5), st.floats(0, 50))
def test_small_rewards_weigh_the_same_at_any_scale(scale, spread):
    returns = ReturnRange(0.0, spread * scale)
    advantage = paid(1 / 16, scale).gain(returns, 0.0) * scale / returns.scale
    assert advantage == pytest.approx(1 / max(2, spread), rel=1e-3)
    assert paid(1 / 16, -scale).gain(returns, 0.0) == paid(1 / 16).gain(returns, 0.0) == pytest.approx(1)


def test_a_small_reward_is_magnified_during_exploration_only_if_it_is_rare():
    returns = ReturnRange(0.0, 0.01)
    assert paid(1 / 4, 0.01).gain(returns, 4.0) == 1 and paid(1 / 4, 0.01).gain(returns, 0.0) == pytest.approx(50)
    assert 25 < paid(1 / 4, 0.01)._replace(mean=1e-4).gain(returns, 4.0) < 50


@given(st.floats(0.05, 1e3), st.floats(1, 50))
def test_a_common_reward_weighs_the_same_at_any_larger_scale_until_exploration_ends(scale, spread):
    returns = ReturnRange(0.0, spread * scale)
    advantage = paid(1 / 2, scale).gain(returns, 4.0) * scale / returns.scale
    assert advantage == pytest.approx(1 / max(20, spread), rel=1e-3)
    assert paid(1 / 2, scale).gain(returns, 0.0) >= 1 and paid(1 / 8, scale).gain(returns, 4.0) >= 1


def test_a_reward_is_damped_by_degrees_and_only_if_it_is_positive_and_beats_another():
    returns = ReturnRange(0.0, 2.0)
    assert paid(5 / 16).gain(returns, 4.0) == pytest.approx(0.1 ** (9 / 16), rel=1e-3)
    for rewards in (paid(0), paid(1), paid(1 / 2, -1.0)):
        assert rewards.gain(returns, 4.0) == 1


@given(st.sampled_from([1.0, -1.0]), st.integers(1, 1000), st.floats(0.125, 50), st.sampled_from([1 / 16, 1 / 2]))
def test_what_every_step_pays_alike_changes_no_gain(sign, base, spread, share):
    def gain(base):
        steps = steps_of({}, sign * base)
        steps.reward[:, : round(share * SHAPE[1])] += 1
        return float(Rewards.unseen().updated(steps).gain(ReturnRange(0.0, spread), 4.0))

    assert gain(base) == pytest.approx(gain(1), rel=1e-2)


@pytest.mark.parametrize("cost", [1e-4, 1e-2])
def test_a_small_cost_of_acting_beside_one_of_time_does_not_end_the_search(cost):
    steps = steps_of({}, -1.0)
    steps.reward[:, : SHAPE[1] // 2] -= cost
    assert Rewards.unseen().updated(steps).share_of_beta(ReturnRange(-31.0, -30.0)) > 0.5


def test_beta_is_gone_before_the_budget_ends():
    weights = [beta_at(OptimismConfig(beta=2), progress) for progress in (0, 0.6, 0.75, 0.9, 1)]
    assert weights == pytest.approx([2, 2, 1, 0, 0])


def test_a_pull_scales_the_tasks_advantage_and_adds_its_own_and_a_penalty():
    probs = np.float32([[0.995], [0.005]])
    policy = action_distribution(ActionLayout(classes=(2,)), None, jnp.log(probs), None)
    pull = Pull(advantages=jnp.array([0.5]), weight=4.0, share_of_entropy=1.0, gain=3.0)
    loss = actor_loss(jnp.array([2.0]), policy, jnp.array([[0.0], [1.0]]), 0.0, pull)
    assert loss[0] == pytest.approx(-(3 * 2 + 0.5) * np.log(0.005) + 0.01 * 4 * np.log(0.015 / 0.005), rel=1e-5)


def test_only_saturated_actions_that_are_allowed_are_raised():
    def loss(logits):
        return saturation(action_distribution(ActionLayout(classes=(4,)), None, logits, allowed)).sum()

    allowed, logits = np.array([[True], [True], [True], [False]]), jnp.array([[30.0], [29.0], [0.0], [0.0]])
    assert loss(logits) == pytest.approx(30.313 + np.log(0.03 / 4), abs=0.01)
    np.testing.assert_allclose(jax.grad(loss)(logits)[2:, 0], [-1, 0], atol=1e-6)


def test_only_a_narrow_or_saturated_normal_is_moved():
    def loss(mean, std):
        return saturation(action_distribution(ActionLayout(reals=1), bounded_normal(mean, std), None, None)).sum()

    by_mean, by_std = jax.grad(loss, (0, 1))(jnp.array([[0.0, 1.5, -4.0, 4.0]]), jnp.array([[0.0, -5.0, 0.0, 0.0]]))
    np.testing.assert_allclose(by_mean[0], [0, 0, -1, 1], atol=1e-3)
    assert np.sign(by_std[0]).tolist() == [0, -1, 0, 0]


def two_rooms():
    """Replay is mostly of room 0 and seldom of room 1. Two rollouts leave a hall, each for one room, and stay."""
    places, rooms = [0] * 11 + [1] * 5, np.eye(4, dtype=np.float32)
    real = Replayed(jax.device_put(in_places(places, VECTORS)), rooms[:, np.tile(places, SHAPE[0])], VECTORS)
    states = np.stack([rooms[:, [2, 2]], *[rooms[:, [0, 1]]] * 8])
    discounts, weights = np.ones((2, 8, 2))
    rows, final = ((x[..., None, :, :], x[..., 0, :]) for x in (states[:-1], states[-1]))  # arrays of any rank
    imagined = Imagined(rows, final, lambda state: state[0][0], discounts, weights, ReturnRange(0.0, 0.0))
    return Curiosity.initial(VECTORS, 4), jax.jit(lambda curiosity: curiosity.updated(real, imagined, 1.0))


def test_the_step_into_a_rare_state_is_preferred_until_all_is_known():
    (curiosity, update), findings = two_rooms(), {}
    for count in range(1, 3001):
        findings[count] = update(curiosity)
        curiosity = findings[count].curiosity
    early, late = (np.diff(findings[count].pull.advantages[0])[0] for count in (100, 3000))
    assert early > 0.2 and abs(late) < early / 4
    assert findings[3000].novelty.max() < LEAST_NOVELTY < findings[100].novelty.max()


def test_a_bonus_is_paid_on_arrival_less_its_mean():
    class Linear(NamedTuple):
        weight: float
        trunk = None

        def __call__(self, features, product):
            return self.weight * features

    states = jnp.log(jnp.array([1.0, 0.5, 0.25])).reshape(3, 1, 1)
    imagined = Imagined(states[:2], states[2], lambda x: x, jnp.ones((2, 1)), None, None)
    with patch("reverie.online.curiosity.first_products", lambda trunks, _: trunks):
        returns, _ = appraised(Heads(Linear(1.0), Linear(0.0)), imagined, 0.1)
    assert returns[:, 0] == pytest.approx([0.4 + DISCOUNT * LAMBDA * 0.15, 0.15])


@cache
def compiled(agent, optimism):
    learner, state = learner_and_state(agent=agent, optimism=optimism, actor_entropy=LEAST_ENTROPY_WEIGHT)
    batch, update = batch_for(agent), jax.jit(learner.update)
    return state, lambda state, beta: update(state, batch, Lean(beta=beta), 0.0, jax.random.key(0))


@pytest.mark.parametrize("agent", ["dreamer", "storm"])
def test_the_bonus_moves_the_actor_alone_and_is_in_no_return(agent):
    state, update = compiled(agent, "reward")
    for _ in range(3):
        state = update(state, 4.0)[0]
    (plain, _, plain_metrics), (curious, notes, metrics) = (update(state, beta) for beta in (0.0, 4.0))
    before, after = named_arrays(plain.agent), named_arrays(curious.agent)
    moved = {name for name in before if (before[name] != after[name]).any()}
    assert moved and all("actor/" in name for name in moved)
    assert all(metrics[name] == plain_metrics[name] for name in ("imagined/return", "imagined/reward", "loss/critic"))
    assert notes.novelty.max() > 0.1


@pytest.mark.parametrize("agent", ["dreamer", "storm"])
def test_beta_zero_is_the_plain_agent_given_large_rewards_and_the_least_entropy(agent):
    def after_three(optimism):
        state, update = compiled(agent, optimism)
        for _ in range(3):
            state, notes, _ = update(state, 0.0)
        return named_arrays(state.agent), notes

    (plain, _), (zeroed, notes) = after_three("none"), after_three("reward")
    for name in plain:
        np.testing.assert_allclose(zeroed[name], plain[name], rtol=0, atol=2e-5)
    assert not notes.novelty.any()


@pytest.mark.slow
def test_a_run_with_beta_zero_takes_the_plain_agents_steps(tmp_path):
    def actions(name, **options):
        options |= {"actor_entropy": LEAST_ENTROPY_WEIGHT}
        run = reverie.train("CartPole-v1", steps=600, out=tmp_path / name, **QUICK | options)
        return reverie.load_dataset(run).actions.tolist()

    assert actions("plain", optimism="none") == actions("zero", beta=0) != actions("default")
