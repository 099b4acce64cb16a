from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reverie.offline.config import CurriculumConfig
from reverie.offline.curricula import curriculum
from reverie.ppo.learner import generalised_advantages

KEY = jax.random.key(0)


def scored(scores, **options):
    """A level replay that has seen one step in each level, with these advantages."""
    levels = curriculum(CurriculumConfig(**options), len(scores))
    return levels.learn(jnp.arange(len(scores)), jnp.array(scores, float))


@pytest.mark.parametrize(
    ("temperature", "leading"),
    [(1, [0.3414, 0.1707, 0.1138]), (0.3, [0.8729, 0.0866, 0.0224]), (0.1, [0.999, 0.001, 0])],
)
def test_the_rank_law(temperature, leading):
    probabilities = scored([5, 1, 90, 2, 3, 70, 4, 6, 7, 8], temperature=temperature, staleness=0).probabilities()
    np.testing.assert_allclose(probabilities[jnp.array([2, 5, 9])], leading, atol=1e-4)


def test_staleness_mixes_in_and_moves_with_each_draw():
    levels = scored([3, 2, 1], temperature=0.01, staleness=0)
    levels, drawn = levels.choose(jnp.full(4, 9), jnp.array([True, False, True, False]), KEY)
    assert (drawn.tolist(), levels.waits.tolist()) == ([0, 9, 0, 9], [0, 2, 2])
    mixed = replace(scored([3, 2, 1], temperature=1, staleness=0.3), waits=jnp.array([0, 1, 3]))
    np.testing.assert_allclose(
        mixed.probabilities(), 0.7 * np.array([6, 3, 2]) / 11 + 0.3 * np.array([0, 1, 3]) / 4, 1e-6
    )
    _, drawn = scored([3, 2, 1], staleness=1).choose(jnp.zeros(200, int), jnp.ones(200, bool), KEY)
    assert np.diff(drawn).all()  # a level that was just drawn has no staleness


def test_draws_follow_the_probabilities():
    _, drawn = scored([1, 3, 2], temperature=1, staleness=0).choose(jnp.zeros(4000, int), jnp.ones(4000, bool), KEY)
    np.testing.assert_allclose(np.bincount(drawn) / 4000, np.array([2, 6, 3]) / 11, atol=0.025)


@given(st.lists(st.integers(0, 3), min_size=5, max_size=5))
def test_probabilities_sum_to_one_and_ties_are_equal(scores):
    probabilities, scores = np.asarray(scored(scores).probabilities()), np.array(scores)
    assert probabilities.sum() == pytest.approx(1)
    np.testing.assert_array_equal(
        np.sign((probabilities[:, None] - probabilities).round(6)), np.sign(scores[:, None] - scores)
    )


def test_unscored_levels_come_first():
    levels = curriculum(CurriculumConfig(), 3).learn(jnp.array([1]), jnp.array([5.0]))
    assert levels.probabilities().tolist() == [0.5, 0, 0.5]


def test_advantages_at_endings_and_at_the_rollouts_end():
    """γ = λ = 1/2. Step 1 terminates, step 3 is truncated, and the episode of step 4 is unfinished."""
    rewards, values, next_values = [1, 2, 1, 1, 3], [1, 1, 2, 2, 1], [1, 99, 2, 6, 4]
    rows = (rewards, values, next_values, np.arange(5) == 1, np.arange(5) == 3)
    advantages = generalised_advantages(
        *(jnp.array(row)[:, None] * (1.0 if i < 3 else True) for i, row in enumerate(rows)), 0.5, 0.5
    )
    # δ = 0.5, 1, 0, 2, 4
    np.testing.assert_allclose(advantages[:, 0], [0.5 + 1 / 4, 1, 0 + 2 / 4, 2, 4])


@pytest.mark.parametrize(("method", "scores"), [("plr", [12 / 4, 6 / 2, 0]), ("plr-pvl", [9 / 4, 0, 0])])
def test_scores_pool_every_step_of_a_level(method, scores):
    """Environment 0 changes level after two steps. No episode has to end, and level 2 is not played."""
    levels, advantages = jnp.array([[0, 1], [0, 1], [0, 0]]), jnp.array([[1.0, -2], [-3, -4], [2, 6]])
    replay = curriculum(CurriculumConfig(method=method, score_rate=0.25), 3).learn(levels, advantages)
    np.testing.assert_allclose(replay.scores, scores)
    assert replay.seen.tolist() == [True, True, False]
    np.testing.assert_allclose(replay.learn(jnp.array([0]), jnp.array([0.0])).scores, np.array(scores) * [0.75, 1, 1])


@pytest.mark.parametrize(("method", "above", "below"), [("plr", 0, 0), ("plr-pvl", 0, 2)])
def test_ranks_of_models_that_the_critic_misjudges(method, above, below):
    """The critic expects no reward. Level 0 pays `reward` at each step, and the others a little noise."""

    def rank(reward):
        rewards = jnp.array([[reward, 0.1, -0.2], [reward, -0.1, 0.2]] * 4)
        zeros, never = jnp.zeros_like(rewards), jnp.zeros(rewards.shape, bool)
        advantages = generalised_advantages(rewards, zeros, zeros, never, never, 0.99, 0.95)
        replay = curriculum(CurriculumConfig(method=method), 3).learn(jnp.tile(jnp.arange(3), (8, 1)), advantages)
        return int(np.sum(replay.probabilities() > replay.probabilities()[0]))

    assert (rank(1.0), rank(-1.0)) == (above, below)


@pytest.mark.parametrize(
    ("method", "kept", "drawn"), [("single", {0}, {0}), ("dr", {9}, {0, 1, 2}), ("dr-step", {0, 1, 2}, {0, 1, 2})]
)
def test_when_the_baselines_draw(method, kept, drawn):
    is_first = jnp.arange(100) < 50
    _, levels = curriculum(CurriculumConfig(method=method), 3).choose(jnp.full(100, 9), is_first, KEY)
    assert (set(levels[50:].tolist()), set(levels[:50].tolist())) == (kept, drawn)
