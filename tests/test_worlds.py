"""World models outside their trainer, and logs that meet the online agents."""

import shutil
import tracemalloc
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from logs import QUICK_OFFLINE, corridor, counting
from PIL import Image
from stored import logged
from tasks import Catch, Nested
from tiny import QUICK, SILENT, TINY

import reverie
from reverie import ReverieError
from reverie.api.online import logs_for
from reverie.core.codecs import Codecs
from reverie.offline.judging import Judges
from reverie.online.logs import LoggedRows

FIXTURES = Path(__file__).parent / "fixtures" / "1"
pytestmark = pytest.mark.filterwarnings("ignore:.*WARN:")


@pytest.mark.parametrize("kind", ["dreamer", "storm", "offline"])
def test_a_model_is_a_gymnasium_environment_and_predicts_from_a_context(kind):
    model = reverie.load_world_model(FIXTURES / kind)
    assert ("optimism" in repr(model)) == (kind == "dreamer") == (model.optimism == "both")
    check_env(env := model.as_env(horizon=3), skip_render_check=True)
    seen, actions = [env.reset(seed=seed)[0] for seed in range(5)], [model.action_space.sample() for _ in range(14)]

    def predicted(count, seed=0):
        return model.predict(seen, actions[4 : 4 + count], context_actions=actions[:4], seed=seed)

    assert all(map(model.observation_space.contains, predicted(10).observations))
    np.testing.assert_allclose(predicted(10).observations[:1], predicted(1).observations, atol=1e-6)
    assert not np.allclose(predicted(10).observations, predicted(10, seed=1).observations)


def test_an_ensemble_has_the_share_of_noise_that_its_judges_bear_out(monkeypatch):
    def futures(share):
        monkeypatch.setattr(Judges, "noise_share", share)
        model = reverie.load_world_model(FIXTURES / "offline")
        start, action = model.as_env().reset(seed=0)[0], model.action_space.sample()
        return len({model.predict([start], [action], seed=seed).observations[0].tobytes() for seed in range(20)})

    assert futures(0.0) <= reverie.load_run(FIXTURES / "offline").options["models"] < futures(1.0)


def test_the_ensemble_predicts_in_the_units_of_the_logs(tmp_path):
    """The corridor, moved to near 1000 and pushed by actions in [-20, 20]."""
    logs = corridor()
    logs |= {name: logs[name] + 1000 for name in ("observations", "next_observations")} | {
        "actions": 20 * logs["actions"]
    }
    run = reverie.train_offline(
        logs, out=tmp_path / "run", **QUICK_OFFLINE | {"model_updates": 1000, "model_learning_rate": 0.02}
    )
    model = reverie.load_world_model(run)
    seen, rewards, endings = model.predict([[1000.0]], [[16.0]] * 3 + [[20.0]] * 2)
    np.testing.assert_allclose(np.ravel(seen), 1000 + np.array([0.2, 0.4, 0.6, 0.85, 1.1]), atol=0.03)
    np.testing.assert_allclose(rewards, [1, 1.2, 1.4, 1.6, 1.85], atol=0.08)
    assert endings[:3].max() < 0.05 < 0.3 < endings[-1]  # these tiny models range from 0.4 to 0.85
    errors = model.compare().errors
    assert (errors["vector"] < 0.1 * errors["vector, no change"]).all()

    env = model.as_env()
    assert env.reset(options={"observation": [1000.5]})[0] == 1000.5
    steps = [env.step([0.0]) for _ in range(20)]
    assert steps[-1][0] == pytest.approx(1000.5, abs=0.15) and [step[3] for step in steps] == [False] * 19 + [True]
    model.picture(tmp_path / "picture.png")
    assert Image.open(tmp_path / "picture.png").width > 500
    with pytest.raises(ReverieError, match="the actions between them"):
        model.predict([[1000.0], [1000.1]], [[0.0]])


def test_logged_steps_become_rows_with_the_reward_that_led_to_them():
    truth = counting((2, 1), (True, False))
    for logs, expected in (
        (truth, [[0.5, 0, 1, 0, 0], [1.5, -0.9, 0, 0, 0], [2.5, 0, 0, 1, 0], [0.5, 0, 1, 0, 0], [1.5, 0.9, 0, 0, 1]]),
        (
            {**truth, "next_observations": None},
            [[0.5, 0, 1, 0, 0], [1.5, -0.9, 0, 0, 0], [1.5, 0, 0, 1, 0], [0.5, 0, 1, 0, 0]],
        ),
    ):
        data = reverie.load_dataset({name: x for name, x in logs.items() if x is not None})
        rows = LoggedRows.of(data)
        step, actions = rows.encoded(np.arange(len(rows.steps)), Codecs.of(data.observation_space, data.action_space))
        np.testing.assert_allclose(np.stack([step.observation["reals"][:, 1], *step[1:5]], 1), expected, atol=1e-6)
        np.testing.assert_allclose(actions[:2, 0], [-1, 0], atol=1e-6)


def test_an_online_run_starts_from_logs_and_its_replay_trains_an_offline_one(tmp_path):
    logs = reverie.collect("CartPole-v1", policy="random", steps=300, out=tmp_path / "logs.npz", quiet=True)
    options = QUICK | {"optimism": "both"}
    run = reverie.train(
        "CartPole-v1", data=tmp_path / "logs.npz", pretrain_updates=20, steps=40, out=tmp_path / "on", **options
    )
    for name in ("advantage_term", "entropy_term", "beta"):
        first, *_, last = logged(run, f"optimism/{name}")
        assert first == (0, 0) and last[1] != 0
    assert (logged(run, "updates")[0], logged(run, "eval/return")[0][0]) == ((0, 20), 0)
    (tmp_path / "logs.npz").unlink()
    replay = reverie.load_dataset(reverie.resume(run, steps=50, **SILENT))
    assert replay.num_steps in (logs.num_steps + 49, logs.num_steps + 50)  # its two streams may part in mid-episode
    np.testing.assert_equal(replay.transitions(np.s_[:100]), logs.transitions(np.s_[:100]))
    assert reverie.train_offline(run, out=tmp_path / "off", **QUICK_OFFLINE).data["steps"] == replay.num_steps
    with pytest.raises(ReverieError, match="does not have the shape"):
        reverie.train("Pendulum-v1", data=run, out=tmp_path / "other", **QUICK)


def test_logs_with_images_need_not_show_the_bounds_of_their_vectors():
    space = gym.spaces.Dict(image=gym.spaces.Box(0, 255, (16, 16, 3), np.uint8), q=gym.spaces.Box(-0.5, 0.5, (2,)))
    observations = gym.vector.utils.batch_space(space, 20).sample()
    data = {"observations": observations, "actions": np.arange(20) % 2, "rewards": np.ones(20)}
    data["truncated"] = np.arange(20) % 10 == 9
    assert logs_for(Codecs.of(space, gym.spaces.Discrete(2), 16), data, {}, 16)
    space["q"] = gym.spaces.Box(-0.5, 0.5, (3,))
    with pytest.raises(ReverieError, match="The logs observe"):
        logs_for(Codecs.of(space, gym.spaces.Discrete(2), 16), data, {}, 16)


@pytest.mark.slow
def test_image_logs_train_a_latent_model_and_are_never_copied_whole(tmp_path):
    count, rng = 12_000, np.random.default_rng(0)
    (folder := tmp_path / "logs").mkdir()
    frames = np.lib.format.open_memmap(folder / "observations.npy", "w+", np.uint8, (count, 64, 64, 3))
    frames[::2, :32] = 200
    for name, values in {
        "actions": rng.integers(3, size=count),
        "rewards": rng.random(count),
        "truncated": np.arange(count) % 50 == 49,
    }.items():
        np.save(folder / f"{name}.npy", values)
    tracemalloc.start()
    data = reverie.load_dataset(folder)
    run = reverie.train_offline(
        data, out=tmp_path / "run", steps=30, log_every=10, image_size=16, replay_memory=0.002, **TINY, **SILENT
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < frames.nbytes / 2
    losses = [loss for _, loss in logged(reverie.resume(run, steps=40, **SILENT), "loss/pixels")]
    assert losses[-1] < 0.9 * losses[0]
    assert reverie.evaluate(run, Catch, episodes=1, video=tmp_path / "play.gif").lengths == 35
    assert Image.open(tmp_path / "play.gif").n_frames > 30
    model = reverie.load_world_model(run)
    model.picture(tmp_path / "dream.gif", horizon=5)
    assert Image.open(tmp_path / "dream.gif").size == (4 * 32, 2 * 32)
    np.testing.assert_array_equal(reverie.load_dataset(run).transitions(0).observations[::15, 0, 0], [200, 0])


def test_a_replay_of_nested_spaces_opens_as_the_steps_that_were_played(tmp_path):
    seen = []

    def recorded():
        return gym.wrappers.TransformObservation(
            Nested(), lambda observation: seen.append(observation) or observation, None
        )

    with pytest.warns(UserWarning, match="untrained"):
        run = reverie.train(
            recorded, out=tmp_path, **QUICK | {"steps": 6, "envs": 1, "eval_episodes": 0, "image_size": 16}
        )
    steps = reverie.load_dataset(run).transitions()
    np.testing.assert_allclose(steps.next_observations["arm"]["q"], [x["arm"]["q"] for x in seen[1:]], rtol=1e-6)
    assert steps.observations["arm"]["grip"].tolist() == [x["arm"]["grip"] for x in seen[:-1]]
    np.testing.assert_allclose(steps.rewards, steps.actions["move"][:, 0], rtol=1e-6)
    assert steps.terminated.tolist() == [False] * 5 + [True]


def test_a_model_says_if_its_run_was_still_exploring(tmp_path):
    folder = shutil.copytree(FIXTURES / "storm", tmp_path / "run")
    assert "exploration" not in repr(reverie.load_world_model(folder))
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"steps": 60,', '"steps": 120,'))
    assert "exploration replays rare rewards" in repr(reverie.load_world_model(folder))


def test_a_finished_run_has_its_report(tmp_path):
    run = reverie.resume(shutil.copytree(FIXTURES / "dreamer", tmp_path / "run"), quiet=True)
    assert (run.path / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert "trained with optimism" in (run.path / "report.html").read_text()
    assert (run.path / "report-tables/error-by-horizon.csv").read_text().startswith("steps ahead,vector,")
