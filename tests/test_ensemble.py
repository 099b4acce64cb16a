from copy import copy
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from logs import corridor, counting

from reverie import load_dataset
from reverie.offline.config import EnsembleConfig, SimulationConfig
from reverie.offline.curricula import Fixed
from reverie.offline.examples import Encoded
from reverie.offline.fitting import Fitter
from reverie.offline.rules import Rules
from reverie.offline.simulator import ModelSimulator
from reverie.offline.survey import survey_of

CONFIG = EnsembleConfig(
    models=1, judges=2, model_width=16, model_depth=2, model_updates=900, model_batch_size=64, model_learning_rate=0.02
)
KEY, BATCH = jax.random.key(0), 600


def fitted(arrays, **options):
    encoded = Encoded(load_dataset(arrays, **options))
    fitter = Fitter(encoded, CONFIG, seed=0)
    while fitter.updates < CONFIG.model_updates:
        fitter.advance()
    return encoded, fitter


@pytest.fixture(scope="module")
def fit():
    """The corridor, with a constant entry and one that moves by noise of standard deviation 0.1."""
    arrays = corridor()
    rng, rows = np.random.default_rng(0), len(arrays["rewards"])
    last = arrays["terminations"] | arrays["truncations"]
    moves = np.split(0.1 * rng.normal(size=rows), np.flatnonzero(last)[:-1] + 1)
    walk = np.concatenate([part.cumsum() for part in moves])
    for name, third in (("observations", walk - np.concatenate(moves)), ("next_observations", walk)):
        arrays[name] = np.c_[arrays[name], np.full(rows, 7.0), third]
    return fitted(arrays, action_bounds=(-1, 1))


def simulator_of(fit, functions=None, **options):
    encoded, fitter = fit
    config = SimulationConfig(**{"horizon": 20, "logged_starts": 0} | options)
    rules = Rules(encoded.observations, encoded.actions, **functions or {})
    return ModelSimulator(fitter.ensemble(np.arange(3)), Fixed(3), config, 0.9, rules, staggered=False)


def step_from(simulator, observation, action, elapsed=0):
    state, _ = simulator.reset(BATCH, KEY)
    episodes = state.episodes._replace(
        observation=jnp.tile(jnp.array(observation)[:, None], BATCH), elapsed=jnp.full(BATCH, elapsed)
    )
    return jax.jit(ModelSimulator.step)(
        simulator, state._replace(episodes=episodes), jnp.tile(jnp.array(action, float).reshape(-1, 1), BATCH), KEY
    )


def test_models_learn_the_dynamics_and_the_noise_of_each_output(fit):
    _, outcome, _ = step_from(simulator_of(fit), [0.2, 7, 0], 0.8)
    np.testing.assert_allclose(outcome.observation.mean(1), [0.4, 7, 0], atol=0.02)
    np.testing.assert_allclose(outcome.observation.std(1), [0, 0, 0.1], atol=0.015)
    np.testing.assert_allclose(outcome.reward, 1.2, atol=0.08)


def test_each_episode_steps_in_its_own_model(fit):
    _, outcome, _ = step_from(simulator_of(fit, noise="none"), [0.2, 7, 0], 0.8)
    by_model = np.asarray(outcome.observation[2]).reshape(-1, 3)
    assert np.ptp(by_model, axis=0).max() < 1e-6 < np.abs(np.diff(by_model[0])).min()


def test_termination_is_learned_and_the_horizon_truncates(fit):
    simulator = simulator_of(fit)
    assert step_from(simulator, [0.95, 7, 0], 0.9)[1].terminated.mean() > 0.9
    assert step_from(simulator, [0.95, 7, 0], -0.9)[1].is_last.mean() < 0.02
    state, outcome, following = step_from(simulator, [0.6, 7, 0], 0, elapsed=19)
    assert (outcome.truncated.mean() > 0.98) & outcome.is_last.all() & (state.episodes.elapsed == 0).all()
    assert outcome.observation[0].min() > 0.5
    assert set(following[0].tolist()) <= set(fit[0].data.episodes.starts[:, 0].astype(np.float32).tolist())


def test_leaving_the_data_is_never_a_prize(fit):
    simulator, outside = simulator_of(fit), [0.0, 7, 9]
    _, outcome, _ = step_from(simulator, outside, 0)
    assert outcome.terminated.all() and outcome.info.out_of_range.all() and (outcome.reward <= 0).all()
    costly = simulator.ensemble._replace(survey=simulator.ensemble.survey._replace(worst_step=np.float32(-2)))
    _, outcome, _ = step_from(replace(simulator, ensemble=costly), outside, 0)
    np.testing.assert_allclose(outcome.reward, -2 / 0.1, 1e-5)
    _, outcome, _ = step_from(simulator_of(fit, out_of_range="clip", range_margin=0), outside, 0)
    assert outcome.observation[2].max() == fit[1].survey.edges[1, 2, 0]


def test_given_functions_replace_what_is_learned(fit):
    functions = {
        "reward_fn": lambda before, action, after: 10 * action[0] + before[0],
        "termination_fn": lambda before, action, after: after[0] > 0.3,
        "start_fn": lambda key: jnp.array([-0.5, 7, 0]),
    }
    _, outcome, following = step_from(simulator_of(fit, functions), [0.2, 7, 0], 3)
    assert np.allclose(outcome.reward, 10.2) & outcome.terminated.all() & (following[0] == -0.5).all()


def test_a_given_termination_sees_past_a_wall(fit):
    simulator = simulator_of(fit, {"termination_fn": lambda before, action, after: after[0] > 0.5})
    survey = simulator.ensemble.survey
    survey = survey._replace(edges=survey.edges.clip(max=0.49), walls=np.ones_like(survey.walls))
    walled = replace(simulator, ensemble=simulator.ensemble._replace(survey=survey))
    assert step_from(walled, [0.45, 7, 0], 0.9)[1].terminated.all()


def test_failed_fits_are_dropped(fit):
    fitter = copy(fit[1])
    for errors, kept in (([1, np.nan, 2], [0, 2]), ([11, 1, 2], [1, 2])):
        failed = fit[1].state.errors._replace(classes=np.float32(errors) * 100)
        fitter.state = fitter.state._replace(errors=failed)
        ensemble = fitter.ensemble(found := fitter.kept(np.s_[:]))
        assert found.tolist() == kept
        np.testing.assert_array_equal(
            ensemble.models.dynamics.layers[0].bias, fitter.state.best.dynamics.layers[0].bias[found]
        )


def test_integer_observations_are_sampled():
    """A ring of 4 states. Action 2 moves on with probability 0.7, and action 0 stays. Action 1 is never logged."""
    rng = np.random.default_rng(0)
    actions = 2 * rng.integers(2, size=4000)
    states = np.append(0, np.cumsum((actions > 0) & (rng.random(4000) < 0.7)) % 4)
    fit = fitted({"observations": states, "actions": actions, "rewards": states[:-1]})
    assert fit[1].survey.offered.ravel().tolist() == [True, False, True]
    _, outcome, _ = step_from(simulator_of(fit), [0.0, 0, 0, 1], [0, 0, 1])
    np.testing.assert_allclose(outcome.observation.mean(1), [0.7, 0, 0, 0.3], atol=0.08)


def test_whole_episodes_are_held_out():
    encoded = Encoded(load_dataset(counting([10] * 50, [False] * 50)))
    training, held = encoded.split(0.1, np.random.default_rng(0))
    assert (len(held), sorted([*training, *held])) == (50, list(range(500)))
    assert not set(training // 10) & set(held // 10)


def test_walls_are_edges_that_the_data_crowds_against():
    normal = np.random.default_rng(0).normal(size=5000)
    arrays = {
        "observations": np.c_[normal, np.cos(3 * normal), np.maximum(normal, 0)],
        "actions": normal,
        "rewards": normal,
    }
    walls = survey_of(Encoded(load_dataset(arrays)), np.random.default_rng(0)).walls
    assert walls[..., 0].tolist() == [[False, True, True], [False, True, False]]
