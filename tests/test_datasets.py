import tracemalloc

import gymnasium as gym
import h5py
import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from logs import SHARED, assert_reads_as, counting, needs_shared, without
from tasks import Catch, Nested

import reverie
from reverie import ReverieError, load_dataset

TRUTH = counting()
LAST = TRUTH["terminations"] | TRUTH["truncations"]
episode_plans = st.lists(st.tuples(st.integers(2, 6), st.booleans()), min_size=1, max_size=6)


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def with_finals(truth):
    """One more observation for each episode."""
    lasts = np.flatnonzero(truth["terminations"] | truth["truncations"])
    return np.insert(truth["observations"], lasts + 1, truth["next_observations"][lasts], axis=0)


@given(episode_plans, st.sampled_from(["next", "none", "finals", "auto-reset"]))
def test_no_transition_crosses_a_boundary(plan, layout):
    truth = counting(*zip(*plan, strict=True))
    arrays = truth if layout == "next" else without(truth, "next_observations")
    if layout == "finals":
        arrays = arrays | {"observations": with_finals(truth)}
    if layout == "auto-reset" and len(plan) > 1:
        arrays = arrays | {"next_observations": np.roll(truth["observations"], -1, 0)}
    assert_reads_as(load_dataset(arrays), truth, final_observations=layout in ("next", "finals"))


def test_d4rl(tmp_path):
    arrays = {name: TRUTH[name] for name in ("observations", "actions")} | {"infos/qpos": np.zeros(3)}
    arrays |= {
        "rewards": TRUTH["rewards"][:, None],
        "terminals": TRUTH["terminations"] * 1.0,
        "timeouts": TRUTH["truncations"],
    }
    assert_reads_as(load_dataset(write_hdf5(tmp_path / "d4rl.hdf5", arrays)), TRUTH, final_observations=False)


def test_d3rlpy_1_ends_at_episode_terminals_alone(tmp_path):
    doubled = TRUTH["terminations"] | np.roll(TRUTH["terminations"], -1)
    arrays = {name: TRUTH[name] for name in ("observations", "actions", "rewards")}
    arrays |= {"terminals": doubled, "episode_terminals": LAST, "discrete_action": False}
    assert_reads_as(load_dataset(write_hdf5(tmp_path / "old.h5", arrays)), TRUTH, final_observations=False)


def test_d3rlpy_2(tmp_path):
    arrays = {"version": "2.1", "num_episodes": 3}
    for index, steps in enumerate(np.split(np.arange(10), [3, 8])):
        arrays |= {f"{name}_{index}": TRUTH[name][steps] for name in ("observations", "actions")}
        arrays |= {f"rewards_{index}": TRUTH["rewards"][steps, None], f"terminated_{index}": index != 1}
    assert_reads_as(load_dataset(write_hdf5(tmp_path / "new.h5", arrays)), TRUTH, final_observations=False)


def test_imitation_leaves_its_pickle_unopened(tmp_path):
    arrays = {"obs": with_finals(TRUTH), "acts": TRUTH["actions"], "rews": TRUTH["rewards"], "indices": [3, 8]}
    np.savez(tmp_path / "demo.npz", **arrays, terminal=[True, False, True], infos=np.array([{}], object))
    assert_reads_as(load_dataset(tmp_path / "demo.npz"), TRUTH, final_observations=True)
    np.savez(tmp_path / "pickled.npz", **arrays | {"obs": np.array([{}], object)})
    with pytest.raises(ReverieError, match="'obs' is not an array of numbers"):
        load_dataset(tmp_path / "pickled.npz")


@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_minari_writes(storage, tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(Nested(), data_format=storage)
    env.action_space.seed(0)
    for episode in range(12):  # so that a listing runs 0, 1, 10, 11
        env.reset(seed=episode)
        while not env.step(env.action_space.sample())[2]:
            pass
    theirs = env.create_dataset("demo/nested-v0")
    ours = load_dataset(tmp_path / "demo" / "nested-v0")
    assert (ours.observation_space, ours.action_space) == (Nested.observation_space, Nested.action_space)
    np.testing.assert_allclose(ours.episode_returns, [episode.rewards.sum() for episode in theirs], rtol=1e-6)
    steps = ours.transitions(np.s_[-6:])
    np.testing.assert_equal(steps.next_observations, jax.tree.map(lambda x: x[1:], theirs[11].observations))
    np.testing.assert_equal(steps.actions, theirs[11].actions)
    assert steps.terminated.tolist() == [False] * 5 + [True]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari_jpeg_frames(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(Catch())
    env.reset(seed=0)
    while not env.step(1)[3]:
        pass
    theirs = env.create_dataset("demo/catch-v0")
    np.testing.assert_array_equal(load_dataset(tmp_path / "demo" / "catch-v0").pool, theirs[0].observations)


@pytest.mark.parametrize("name", ["folder-v0", "one.h5", "own.npz"])
def test_saving_loses_nothing(name, tmp_path):
    data = reverie.collect(Nested, policy="random", steps=30, out=tmp_path / name, quiet=True)
    again = load_dataset(tmp_path / name)
    np.testing.assert_equal(again.transitions(), data.transitions())
    assert (again.observation_space, again.action_space) == (Nested.observation_space, Nested.action_space)
    assert again.behaviour == data.behaviour
    with pytest.raises(ReverieError, match="never overwritten"):
        reverie.save_dataset(data, tmp_path / name)


@given(episode_plans, st.integers(1, 36), st.integers(0, 9))
def test_subsamples_are_logged_steps_and_keep_the_starts(plan, count, seed):
    data = load_dataset(counting(*zip(*plan, strict=True)))
    part = data.subsample(min(count, data.num_steps), seed)
    rows = data.rewards.searchsorted(part.rewards)
    assert len(set(rows)) == min(count, data.num_steps)
    np.testing.assert_equal(part.transitions(), data.transitions(rows))
    np.testing.assert_equal(part.episodes, data.episodes)


def test_subsampling_is_uniform_and_survives_saving(tmp_path):
    data = load_dataset(counting((100, 900), (True, False)))
    part = data.subsample(300, seed=1)
    assert 15 < np.sum(part.transitions().observations[:, 0] < 1) < 45
    with pytest.raises(ReverieError, match=r"Save as \.npz"):
        reverie.save_dataset(part, tmp_path / "minari")
    reverie.save_dataset(part, tmp_path / "part.npz")
    np.testing.assert_equal(load_dataset(tmp_path / "part.npz").transitions(), part.transitions())
    assert load_dataset(tmp_path / "part.npz").mean_return == data.mean_return


def test_shuffled_rows_are_unconnected_transitions():
    truth = counting((40, 40, 40), (True, False, True))
    order = np.random.default_rng(0).permutation(120)
    data = load_dataset({name: array[order] for name, array in truth.items()})
    np.testing.assert_array_equal(data.transitions().next_observations, truth["next_observations"][order])
    np.testing.assert_array_equal(data.transitions().terminated, truth["terminations"][order])
    assert (data.num_episodes, data.mean_return) == (0, None)


def test_a_jump_in_next_observations_is_a_reset():
    assert_reads_as(load_dataset(without(TRUTH, "truncations")), TRUTH, final_observations=True)


def test_episode_length_cuts_logs_without_time_limits():
    truth = counting((4, 2, 4, 4), (False, True, False, False))
    assert_reads_as(load_dataset(without(truth, "truncations", "next_observations"), episode_length=4), truth, False)


@pytest.mark.parametrize(
    ("lengths", "endings", "terminal", "horizon"),
    [
        ((7, 7, 7), None, (False, False, False), 7),
        ((7, 3, 7, 7), None, (False, True, False, False), 7),
        ((7, 3, 7, 4), None, (True, True, True, True), 1000),
        ((100, 3), None, (False, True), 100),
        ((7, 7, 7), "terminal", (True, True, True), 1000),
        ((7, 3), "time-limit", (False, False), 7),
    ],
)
def test_one_done_flag(lengths, endings, terminal, horizon):
    truth = counting(lengths, terminal)
    arrays = without(truth, "terminations", "truncations") | {"done": truth["terminations"] | truth["truncations"]}
    assert_reads_as(load_dataset(arrays, endings=endings), truth, final_observations=True)
    assert reverie.inspect(arrays, endings=endings)["horizon"] == horizon


def test_files_that_each_hold_an_episode():
    episodes = [without(counting([n], [n == 5]), "truncations") for n in (20, 20, 20, 5)]
    found = reverie.inspect(episodes)
    assert (found["episodes"], found["horizon"], found["endings"]["terminated"]) == (4, 20, 1)


def test_inverted_flags_and_columns_beside_vectors():
    arrays = without(TRUTH, "terminations", "truncations") | {
        "masks": ~TRUTH["terminations"],
        "dones_float": LAST * 1.0,
    }
    assert_reads_as(load_dataset(arrays), TRUTH, final_observations=True)
    assert load_dataset([load_dataset(arrays), arrays | {"actions": TRUTH["rewards"]}]).num_episodes == 6
    assert not load_dataset(TRUTH | {"actions": np.linspace(-0.7, 0.7, 10)}).notes


def test_an_unfinished_episode_gives_steps_but_no_return():
    data = load_dataset(TRUTH, rows=9)
    assert (data.num_steps, data.episode_lengths.tolist(), len(data.episodes.starts)) == (9, [3, 5], 3)
    assert load_dataset(TRUTH, rows=2).episode_lengths.tolist() == [2]


def test_several_sources_stay_apart(tmp_path):
    steps = without(TRUTH, "next_observations")
    for name, rows in (("run2", np.s_[:3]), ("run10", np.s_[3:])):
        np.savez(tmp_path / name, **{key: array[rows] for key, array in steps.items()})
    assert_reads_as(load_dataset(tmp_path), TRUTH, final_observations=False)
    cut = load_dataset([{key: array[:2] for key, array in steps.items()}, tmp_path / "run10.npz"])
    assert cut.transitions().has_next[:3].tolist() == [True, False, True]
    with pytest.raises(ReverieError, match=r"observations differ between .*run2"):
        load_dataset([tmp_path / "run2.npz", steps | {"observations": np.zeros((10, 3))}])


@pytest.mark.parametrize(
    ("actions", "options", "space"),
    [
        (np.arange(10) % 3, {}, spaces.Discrete(3)),
        (np.arange(10.0)[:, None] % 3 - 1, {}, spaces.Discrete(3, start=-1)),
        (np.stack([np.arange(10) % 2, np.arange(10) % 4], 1), {}, spaces.MultiDiscrete([2, 4])),
        (np.arange(10) % 3, {"action_kind": "continuous"}, spaces.Box(0, 2)),
        (np.eye(3)[np.arange(10) % 3], {}, spaces.Discrete(3)),
        (np.arange(10) * 50, {}, spaces.Box(0, 450)),
        (np.arange(10) / 4, {"action_bounds": (-1, 1)}, spaces.Box(-1, 1)),
        (np.arange(10) % 2, {"action_space": spaces.Discrete(5)}, spaces.Discrete(5)),
    ],
)
def test_action_spaces(actions, options, space):
    assert load_dataset(TRUTH | {"actions": actions}, **options).action_space == space


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"rewards": np.where(np.arange(10) == 4, np.nan, 0)}, {}, "row 4: 'rewards' is empty or NaN"),
        ({"actions": np.where(np.arange(10) == 6, 1e60, 0)}, {}, "row 6: 'actions' is 1e.60"),
        ({"rewards": np.zeros(9)}, {}, "'rewards' has 9 rows and 'actions' has 10"),
        ({"rewards": np.zeros((10, 2))}, {}, "one number for each step"),
        ({"terminations": np.arange(10)}, {}, "row 2: 'terminations' is 2"),
        ({"rewards": np.array(["high"] * 10)}, {}, "'rewards' .* must be numbers"),
        ({"next_observations": np.zeros((10, 3))}, {}, "next observations"),
        ({"actions": np.arange(10)}, {"action_space": spaces.Discrete(4)}, "is 4 in row 4, outside"),
        ({}, {"observation_space": spaces.Box(0, 1, (3,))}, "does not have the shape"),
        ({}, {"action_bounds": (1, -1)}, "greater high end"),
        ({}, {"columns": {"rewards": "rewrds"}}, "Did you mean rewards"),
        ({}, {"rowz": 3}, "Did you mean rows"),
    ],
)
def test_faults_are_named(change, options, message):
    with pytest.raises(ReverieError, match=message):
        load_dataset(TRUTH | change, **options)


@pytest.mark.parametrize("name", ["x.h5", "x.npz", "x.parquet", "x.csv", "x.pkl"])
@pytest.mark.parametrize("content", [b"", b"\x89\xff garbage"])
def test_unreadable_files_are_named(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ReverieError, match=name):
        load_dataset(tmp_path / name)


def test_loading_and_encoding_make_few_copies(tmp_path):
    from reverie.offline.examples import Encoded
    from reverie.offline.survey import survey_of

    rows, rng = 2_000_000, np.random.default_rng(0)
    arrays = {"observations": rng.random((rows, 3), np.float32), "actions": rng.random((rows, 1), np.float32)}
    arrays |= {name: np.arange(rows, dtype=np.float32) % 200 // 199 for name in ("rewards", "timeouts")}
    path = write_hdf5(tmp_path / "large.h5", arrays)
    tracemalloc.start()
    encoded = Encoded(load_dataset(path))
    survey_of(encoded, rng), encoded.split(0.1, rng)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * sum(array.nbytes for array in arrays.values())


@needs_shared
@pytest.mark.parametrize(
    ("name", "episodes", "steps", "mean", "terminated", "horizon"),
    [
        ("d3rlpy/pendulum_random_v1.1.0.h5", 500, 99_500, -1223.6, 0, 199),
        ("d3rlpy/cartpole_random_v1.1.0.h5", 4512, 99_999, 22.2, 4511, 1000),
        ("dajax/CartPole-v1_timesteps_10000_0.csv", 471, 10_000, 21.2, 471, 1000),
        ("dajax/Pendulum-v1_timesteps_10000_0.csv", 50, 10_000, -1295.5, 0, 200),
        ("dajax/brax_hopper_timesteps_10000_200.csv", 10, 10_000, 1634.8, 0, 1000),
        ("imitation/pendulum_final.npz", 56, 11_200, -189.4, 0, 200),
    ],
)
def test_real_logs(name, episodes, steps, mean, terminated, horizon):
    found = reverie.inspect(SHARED / name)
    assert (found["episodes"], found["steps"], found["horizon"]) == (episodes, steps, horizon)
    assert (round(found["mean_return"], 1), found["endings"]["terminated"]) == (mean, terminated)


@needs_shared
@pytest.mark.parametrize("name", ["d3rlpy/cartpole_random_v1.1.0.h5", "dajax/CartPole-v1_timesteps_10000_0.csv"])
def test_real_transitions_obey_the_real_dynamics(name):
    steps, env = load_dataset(SHARED / name, rows=500).transitions(), gym.make("CartPole-v1").unwrapped
    for row in range(499):
        env.reset()
        env.state = steps.observations[row]
        observation, _, terminated, *_ = env.step(int(steps.actions[row]))
        assert terminated == steps.terminated[row] != steps.has_next[row]
        assert terminated or np.allclose(observation, steps.next_observations[row], atol=1e-5)
