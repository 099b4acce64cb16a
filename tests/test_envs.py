import os
import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from tasks import Counter, Gate

from reverie import ReverieError
from reverie.envs.batch import Envs
from reverie.envs.config import EnvConfig
from reverie.envs.copies import InTurn
from reverie.envs.source import EnvSource
from reverie.envs.stream import EnvStream

needs_atari = pytest.mark.skipif(not find_spec("ale_py"), reason="needs the atari extra")
needs_dmc = pytest.mark.skipif(not find_spec("dm_control"), reason="needs the dmc extra")


def opened(env, kwargs=None, count=1, **config):
    return EnvSource(env, EnvConfig(**config), kwargs).open(count)


def stream_of(envs, seed=0):
    return EnvStream(Envs(InTurn(envs), EnvConfig()), 64, seed)


def record(envs, count, limit=9):
    stream = stream_of(envs)
    ticks = [stream.tick(np.ones((len(envs), stream.codecs.actions.layout.width)), limit) for _ in range(count + 1)]
    return [tick.step for tick in ticks], [episode for tick in ticks for episode in tick.ended]


@pytest.mark.parametrize("terminal", [False, True])
def test_an_episode_keeps_its_final_observation_and_its_kind_of_ending(terminal):
    steps, episodes = record([Counter(3, terminal)], 5)
    assert [step.observation["reals"].item() for step in steps] == [0, 1, 2, 3, 0, 1]
    assert [step.reward.item() for step in steps] == [0, 1, 2, 3, 0, 1]
    assert [step.is_first.item() for step in steps] == [True, False, False, False, True, False]
    assert [(step.terminated.item(), step.truncated.item()) for step in steps if step.is_last] == [
        (terminal, not terminal)
    ]
    assert episodes == [(6, 3)]


def test_no_more_decisions_are_played_than_the_limit():
    envs = [Counter(), Counter(), Counter()]
    record(envs, 1, limit=2)
    assert [env.calls for env in envs] == [1, 1, 0]


def test_action_repeat_sums_rewards_and_the_time_limit_counts_decisions():
    with opened(Counter, {"length": 99}, action_repeat=2, time_limit=2) as envs:
        steps, episodes = record(envs, 2)
    assert [step.reward.item() for step in steps] == [0, 1 + 2, 3 + 4]
    assert steps[-1].truncated
    assert episodes == [(10, 2)]


def test_copies_start_differently_and_repeatably():
    with opened("CartPole-v1", count=4) as envs:
        first, again = (record(envs, 0)[0][0].observation["reals"] for _ in range(2))
    assert len(np.unique(first, axis=0)) == 4
    np.testing.assert_array_equal(first, again)


def test_a_module_can_supply_a_factory_or_register_an_id():
    with opened("tasks:Counter", {"length": 7}) as (env,):
        assert env.length == 7
    with opened("tasks:Pendulum-v1", {"g": 1.5}) as (env,):
        assert env.unwrapped.g == 1.5


def test_only_environments_that_we_made_are_closed():
    closed = []

    class Closing(Counter):
        def close(self):
            closed.append(self)

    with opened(Closing(), count=3) as lent, opened(Closing, count=2) as made:
        assert len(lent) == 1
    assert set(closed) == set(made)


SHARED = Counter()


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        ("CartPol-v1", None, "Did you mean CartPole-v1"),
        ("CartPole-v9", None, "v9"),
        ("no_such_module:make", None, "Cannot import 'no_such_module'"),
        ("CartPole-v1", {"colour": 1}, "rejects its env_kwargs"),
        ("FrozenLake-v1", {"map_name": "5x5"}, "rejects its env_kwargs"),
        (lambda size: Counter(size), None, "missing 1 required"),
        (lambda: __import__("no_such_simulator"), None, "needs the module no_such_simulator"),
        (type("Old", (Counter,), {"reset": lambda self: 0}), None, "cannot be seeded"),
        (lambda: None, None, "got NoneType"),
        (lambda: SHARED, None, "the same environment each time"),
        pytest.param("atari/Pong", None, "Did you mean atari/pong", marks=needs_atari),
        pytest.param("dmc/walker-walk", None, "Did you mean dmc/walker_walk", marks=needs_dmc),
    ],
)
def test_a_bad_environment_is_explained(env, kwargs, message):
    with pytest.raises(ReverieError, match=message), opened(env, kwargs, count=2):
        pass


def test_annotations_may_name_what_only_a_type_checker_imports():
    class Typed(Counter):
        def reset(self, *, seed: Unimported = None, options=None):
            return super().reset(seed=seed)

    with opened(Typed) as (env,):
        assert env.reset(seed=0)[0] in env.observation_space


@pytest.mark.parametrize(("env", "module"), [("atari/pong", "ale_py"), ("dmc/walker_walk", "dm_control")])
def test_a_missing_extra_is_named(env, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ReverieError, match=rf"pip install '\.\[{env.split('/')[0]}\]'") as error, opened(env):
        pass
    assert ("]' && pip install --no-deps dm-control" in str(error.value)) == (module == "dm_control")


def altered(at, **values):
    """A `Counter` whose step number `at` returns some other values."""

    class Altered(Counter):
        def step(self, action):
            result = dict(
                zip(("observation", "reward", "terminated", "truncated", "info"), super().step(action), strict=True)
            )
            return tuple((result | (values if self.calls == at else {})).values())

    return Altered()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"reward": np.nan}, "reward nan"),
        ({"reward": [1, 2]}, r"reward \[1, 2\]"),
        ({"reward": "high"}, "reward 'high'"),
        ({"terminated": np.zeros(2, bool)}, "terminated flag"),
        ({"observation": [np.inf]}, "'observation' holds NaN or infinity"),
        ({"observation": np.zeros(2)}, r"'observation' has shape \(2,\), but its space declares shape \(1,\)"),
        ({"extra": 0}, "five values"),
    ],
)
def test_a_bad_value_is_named_with_its_step(values, message):
    with pytest.raises(ReverieError, match=f"At step 5: .*{message}"):
        record([altered(5, **values)], 9)


def lanes_of(stream, ticks, limit=99):
    """What each environment showed, as (count, is_first, is_last)."""
    lanes = [[] for _ in range(len(stream))]
    for _ in range(ticks):
        step, moved, _ = stream.tick(np.ones((len(stream), 2)), limit)
        for lane in np.flatnonzero(moved):
            lanes[lane].append((step.observation["reals"][lane, 0], step.is_first[lane], step.is_last[lane]))
    return lanes


class InJax(gym.vector.VectorWrapper):
    def step(self, actions):
        *arrays, info = self.env.step(actions)
        return *map(jnp.asarray, arrays), info


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("limit", [1, 99])
def test_a_vector_environment_gives_whole_episodes_in_every_mode(mode, limit):
    vector = gym.vector.SyncVectorEnv([lambda: Counter(3), lambda: Counter(5, True)], copy=False, autoreset_mode=mode)
    with EnvSource(InJax(vector), EnvConfig()).batch(7) as envs:
        lanes = lanes_of(EnvStream(envs, 64, 0), 40, limit)
    for rows, length in zip(lanes, (3, 5), strict=True):
        assert len(rows) > 12
        assert rows == [(n % (length + 1), n % (length + 1) == 0, n % (length + 1) == length) for n in range(len(rows))]


def test_workers_give_the_same_steps_and_pass_on_a_crash():
    def played(workers):
        with EnvSource(lambda: gym.make("CartPole-v1"), EnvConfig()).batch(3, workers) as envs:
            return lanes_of(EnvStream(envs, 64, 0), 30)

    assert played(2) == played(0)
    crashing = EnvSource(lambda: gym.wrappers.TransformReward(Counter(), lambda r: 1 / (r - 2)), EnvConfig())
    with pytest.raises(ZeroDivisionError), crashing.batch(1, 1) as envs:
        lanes_of(EnvStream(envs, 64, 0), 5)


@pytest.mark.parametrize("via", ["info", "method", "observation"])
@pytest.mark.parametrize("vector", [False, True])
def test_masks_are_found_wherever_they_are_given(via, vector):
    env = partial(Gate, via)
    env = gym.vector.SyncVectorEnv([env] * 2, autoreset_mode=AutoresetMode.SAME_STEP) if vector else env
    with EnvSource(env, EnvConfig()).batch(2) as envs:
        stream = EnvStream(envs, 64, 0)
        for _ in range(30):
            step = stream.tick(stream.random_actions(), 9).step
            allowed = stream.codecs.observations.layout.allowed(step.observation)
            assert ((allowed == (np.arange(5)[:, None] != step.observation["classes"][:, 0])) | step.is_last).all()


def test_a_mask_that_could_not_be_obeyed_is_refused():
    class Late(Gate):
        def reset(self, **kwargs):
            return super().reset(**kwargs)[0], {}

    for env, config, message in (
        (Late, {}, "reset gave none"),
        (Gate, {"action_repeat": 2}, "Leave out action_repeat"),
    ):
        with pytest.raises(ReverieError, match=message), EnvSource(env, EnvConfig(**config)).batch(1) as envs:
            stream = EnvStream(envs, 64, 0)
            for _ in range(2):
                stream.tick(np.eye(5)[[envs.copies.envs[0].unwrapped.turn - 1]], 1)


def test_action_bounds_narrow_the_space():
    with EnvSource("Pendulum-v1", EnvConfig(action_bounds=(-1, 0.5))).batch(1) as envs:
        assert envs.action_space == gym.spaces.Box(-1, 0.5)
    with (
        pytest.raises(ReverieError, match="goes beyond"),
        EnvSource("Pendulum-v1", EnvConfig(action_bounds=(0, 3))).batch(1),
    ):
        pass


@pytest.mark.parametrize(
    "env",
    [
        "CartPole-v1",
        "FrozenLake-v1",
        pytest.param("atari/breakout", marks=needs_atari),
        pytest.param("dmc/walker_walk", marks=needs_dmc),
    ],
)
def test_a_stream_goes_on_from_its_snapshot(env):
    def play(stream, ticks):
        return [stream.tick(stream.random_actions(), 9) for _ in range(ticks)]

    source = EnvSource(env, EnvConfig(time_limit=25))
    with source.batch(1) as envs, source.batch(1) as others:
        stream, restored = EnvStream(envs, 64, 3), EnvStream(others, 64, 3)
        play(stream, 70)
        assert restored.restore(stream.snapshot(), replaying=True) == 0
        np.testing.assert_equal(play(restored, 40), play(stream, 40))


def test_an_environment_that_never_repeats_itself_is_not_moved_by_a_restore():
    def noisy():
        return gym.wrappers.TransformObservation(Counter(99), lambda x: x + np.random.random(), None)

    stream, restored = stream_of([noisy()]), stream_of([env := noisy()])
    lanes_of(stream, 10)
    assert restored.restore(stream.snapshot(), replaying=True) == 1
    assert env.unwrapped.calls == 0
    assert lanes_of(restored, 1)[0][0][1]


def atari_memory(seed, **config):
    with opened("atari/breakout", noops=0, **config) as (env,):
        env.reset(seed=seed)
        for action in np.random.default_rng(0).integers(4, size=100):
            env.step(action)
        return env.ale.getRAM().tobytes()


@needs_atari
def test_sticky_actions_take_effect_and_are_seeded():
    assert atari_memory(0, sticky_actions=0) == atari_memory(1, sticky_actions=0)
    assert atari_memory(0, sticky_actions=0.25) != atari_memory(1, sticky_actions=0.25)
    assert atari_memory(0, sticky_actions=0.25) == atari_memory(0, sticky_actions=0.25)


@needs_atari
def test_an_atari_step_is_four_frames_and_shows_the_maximum_of_the_last_two():
    from PIL import Image

    with opened("atari/space_invaders", count=2, sticky_actions=0) as (env, twin):
        env.reset(seed=0), twin.reset(seed=0)
        for _ in range(50):
            observation = env.step(1)[0]
            screens = [(twin.ale.act(twin.ale.getMinimalActionSet()[1]), twin.ale.getScreenRGB())[1] for _ in range(4)]
            expected = Image.fromarray(np.maximum(*screens[2:])).resize((64, 64), Image.Resampling.BILINEAR)
            np.testing.assert_array_equal(observation, expected)


@needs_atari
def test_episodes_start_with_up_to_thirty_idle_frames():
    with opened("atari/pong") as (env,):
        env.reset(seed=0)
        assert {(env.reset(), env.ale.getEpisodeFrameNumber())[1] for _ in range(150)} == set(range(31))


@needs_atari
def test_the_full_atari_protocol():
    with opened("atari/pong", image_size=96, grayscale=True, all_actions=True) as (env,):
        assert env.observation_space.contains(env.reset(seed=0)[0])
        assert (env.observation_space.shape, env.action_space.n) == ((96, 96, 1), 18)


@needs_dmc
def test_a_control_task_shows_every_entry_and_ends_by_time_limit():
    with opened("dmc/walker_walk", action_repeat=2) as envs:
        assert stream_of(envs).codecs.observations.layout.reals == (
            ("height", 1),
            ("orientations", 14),
            ("velocity", 9),
        )
        steps, episodes = record(envs, 500)
        again, _ = record(envs, 0)
    assert (steps[-1].truncated, steps[-1].terminated, episodes[0].length) == (True, False, 500)
    np.testing.assert_array_equal(steps[0].observation["reals"], again[0].observation["reals"])


@needs_dmc
def test_control_pixels_render_with_no_display(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    with opened("dmc/cup_catch", pixels=True) as envs:
        steps, _ = record(envs, 5)
    assert steps[0].observation["image"].shape == (1, 64, 64, 3)
    assert (steps[0].observation["image"] != steps[-1].observation["image"]).any()


@needs_dmc
def test_without_opengl_state_works_and_pixels_say_what_to_install():
    script = """
from reverie.envs.source import EnvSource, EnvConfig
for pixels in (False, True):
    with EnvSource("dmc/cartpole_swingup", EnvConfig(pixels=pixels)).open(1) as (env,):
        print(sorted(env.reset()[0]))
"""
    variables = {**os.environ, "MUJOCO_GL": "disable"}
    result = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
    assert result.stdout == "['position', 'velocity']\n"
    assert "libosmesa6" in result.stderr
