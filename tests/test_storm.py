import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from parity import assert_close
from tasks import Nested
from tiny import NO_LEAN, TINY_STORM, learner_and_state, random_batch

import reverie
from reverie import ReverieError
from reverie.cli import main
from reverie.core import distributions
from reverie.core.distributions import SymlogTwoHot
from reverie.core.layers import by_column, by_time
from reverie.core.trees import named_arrays
from reverie.envs.config import EnvConfig
from reverie.envs.source import EnvSource
from reverie.envs.stream import EnvStream
from reverie.online.presets import departures, resolve
from reverie.online.storm import convolutions, transformer
from reverie.online.storm.imagination import imagine

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def storm():
    return learner_and_state(agent="storm")


@pytest.fixture
def likeliest_latents(monkeypatch):
    monkeypatch.setattr(distributions, "draw_classes", lambda probs, key: probs.argmax(1))


def with_starts(batch, *rows):
    """`batch` with sequence i beginning a new episode at rows[i]."""
    is_first = np.arange(len(batch.steps.reward))[:, None] == np.array(rows)
    return batch._replace(steps=batch.steps._replace(is_first=is_first))


@pytest.mark.parametrize("few_scores", [0, 256])
def test_cached_steps_equal_the_masked_pass(storm, few_scores, monkeypatch):
    """Episodes begin before, at and after the end of the context."""
    learner, state = storm
    context = jax.tree.map(lambda x: x[:4], with_starts(random_batch(), 1, 2, 3, 9)._replace(memory={}))
    dream = jax.jit(lambda: imagine(state.agent, state.statistics, state.slow_critic, context, learner.config, KEY))()
    assert dream.positions.T.tolist()[1:3] == [[0, 1, 0, 1, 2, 3, 4], [0, 1, 2, 0, 1, 2, 3]]
    imagined = by_column(dream.rollout.state.z), by_column(dream.rollout.action)
    z, actions = (jnp.hstack(parts) for parts in zip(dream.context, imagined, strict=True))
    monkeypatch.setattr(transformer, "FEW_SCORES", few_scores)
    h = by_time(jax.jit(lambda: state.agent.model.transformer(z, actions, dream.positions, outputs=7)[0])(), 7)
    np.testing.assert_allclose(dream.rollout.next_state.h, h[3:], atol=1e-5)
    np.testing.assert_allclose(dream.rollout.state.h[0], h[2] * np.array([1, 1, 0, 1]), atol=1e-5)


@pytest.mark.parametrize("separate", [True, False])
def test_whether_episodes_leak_into_each_other(separate):
    """The reward on a first step, and the action before it, belong to no episode."""
    model, batch = (
        learner_and_state(agent="storm", separate_episodes=separate)[1].agent.model,
        with_starts(random_batch(), 3, 3, 5, 2),
    )
    is_first = batch.steps.is_first
    changed = batch._replace(
        steps=batch.steps._replace(reward=batch.steps.reward + 5 * is_first),
        previous_actions=batch.previous_actions * ~is_first[..., None],
    )
    fit = jax.jit(model.__class__.fit)
    assert (fit(model, batch, KEY)[0] == fit(model, changed, KEY)[0]) == separate


@pytest.mark.usefixtures("likeliest_latents")
def test_acting_sees_what_imagination_starts_from():
    learner, state = learner_and_state(agent="storm", history=3)
    controller, batch = learner.controller(state), with_starts(random_batch(), 5, 6, 7, 2)._replace(memory={})
    acting, act = controller.initial_state(4), jax.jit(lambda *arguments: controller.act(*arguments, KEY, greedy=True))
    for t in range(8):
        observations = {"reals": batch.steps.observation["reals"][t]}
        acting = act(acting._replace(action=batch.previous_actions[t].T), observations, batch.steps.is_first[t])
    context = jax.tree.map(lambda x: x[4:], batch)
    dream = jax.jit(lambda: imagine(state.agent, state.statistics, state.slow_critic, context, learner.config, KEY))()
    start = jax.tree.map(lambda x: x[0], dream.rollout.state)
    np.testing.assert_allclose(acting.action, controller.actor(start.features).mode(), atol=1e-6)
    assert np.abs(acting.action).min() > 1e-4


def test_imagination_keeps_to_trained_positions(storm):
    learner, state = storm
    context = jax.tree.map(lambda x: x[:4], with_starts(random_batch(), 1, 2, 3, 9)._replace(memory={}))
    positions = jax.jit(lambda: learner.imagined_gradients(state, context, NO_LEAN, KEY, 2)[2].dream.positions)()
    assert positions.T.tolist()[1] == [0, 1, 0, 1, 2, 2, 2]


def test_dropout_is_on_in_the_update_alone():
    model = learner_and_state(agent="storm", dropout=0.5)[1].agent.model.transformer
    run = jax.jit(lambda key: model(jnp.ones((12, 2)), jnp.ones((2, 2)), jnp.zeros((1, 2), int), 1, key)[0])
    assert np.ptp(run(None), axis=1).max() == 0 < np.ptp(run(KEY), axis=1).max()


@pytest.mark.parametrize("channels", [3, convolutions.NARROWEST], ids=["cells", "tiles"])
@pytest.mark.parametrize("layer", [convolutions.halving, convolutions.doubling])
def test_convolutions_and_their_gradients_are_the_usual_ones(layer, channels, monkeypatch):
    monkeypatch.setattr(convolutions, "PIXELS_AT_ONCE", 1)
    rng, halves = np.random.default_rng(0), layer is convolutions.halving
    shapes = (4, 4, channels, 5), (64, 24, 24, channels), (64, 12, 12, 5)
    kernel, *both = (rng.standard_normal(shape, np.float32) for shape in shapes)
    x, cotangent = both if halves else both[::-1]

    def usual(kernel, x):
        if halves:
            return jax.lax.conv_general_dilated(x, kernel, (2, 2), "SAME", dimension_numbers=convolutions.LAYOUT)
        return jax.lax.conv_transpose(x, kernel, (2, 2), "SAME", transpose_kernel=True)

    def results(function):
        value, pull_back = jax.vjp(function, kernel, x)
        return value, *pull_back(cotangent)

    ours = jax.jit(lambda: results(lambda kernel, x: convolutions.in_groups(layer(kernel, 24), 24, x)))()
    for actual, expected in zip(ours, results(usual), strict=True):
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("bins", [40, 41])
def test_the_two_hot_target_has_the_targets_mean(bins):
    targets = jnp.array([-3e4, -1.0, 0.0, 0.003, 250.0])
    weights = 1 / bins - jax.grad(lambda logits: SymlogTwoHot(logits).loss(targets).sum())(jnp.zeros((bins, 5)))
    np.testing.assert_allclose(SymlogTwoHot(jnp.log(weights.clip(1e-12))).mean(), targets, rtol=1e-3, atol=1e-4)


def test_mixed_spaces_train_resume_predict_and_load(tmp_path):
    options = TINY_STORM | {"envs": 2, "train_ratio": 4, "eval_episodes": 1, "image_size": 16, "quiet": True}
    run = reverie.train(Nested, steps=60, optimism="both", out=tmp_path, report=False, **options)
    before = named_arrays(run.policy.controller)
    run = reverie.resume(run, env=Nested, steps=90, quiet=True, report=False)
    after = named_arrays(run.policy.controller)
    assert all((before[name] != after[name]).any() for name in before if name.startswith(("statistics", "actor")))
    logged = {name for row in run.metrics for name in row}
    assert {"loss/pixels", "loss/decoder/arm/q", "optimism/entropy_term", "optimism/bonus"} <= logged
    assert reverie.evaluate(run, Nested, episodes=2).lengths.tolist() == [6, 6]
    env = reverie.load_world_model(run).as_env()
    assert all(map(Nested.observation_space.contains, (env.reset(seed=0)[0], env.step(env.action_space.sample())[0])))


def test_the_preset():
    config = resolve({"agent": "storm", "preset": "atari100k"}, "atari")
    assert (config.run.train_ratio, config.optimism.eta, config.optimism.reach) == (1024, 3e-4, "transition")
    assert (config.env.terminal_lives, config.env.noops, config.model.act_on, departures(config)) == (
        True,
        0,
        "prior",
        {},
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agent": "storm", "blocks": 2}, "blocks is for the agent dreamer, not storm"),
        ({"heads": 2}, "heads is for the agent storm, not dreamer"),
        ({"agent": "storm", "size": "12m"}, "one published setting"),
        ({"agent": "storm", "imagination_horizon": 99}, "cannot|can exceed"),
        ({"agent": "strom"}, "Choose from dreamer, storm"),
    ],
)
def test_mistakes(options, message, tmp_path):
    with pytest.raises(ReverieError, match=message):
        reverie.train("CartPole-v1", out=tmp_path, **options)


def test_a_lost_life_is_terminal_without_a_reset():
    pytest.importorskip("ale_py")
    with EnvSource("atari/breakout", EnvConfig(terminal_lives=True, resize="area", noops=0)).batch(1) as envs:
        stream, steps = EnvStream(envs, 64, 0), []
        while not steps or not steps[-1].is_last[0]:
            steps.append(stream.tick(np.eye(4)[1:2], limit=1).step)
    assert [sum(getattr(step, name)[0] for step in steps) for name in ("is_terminal", "terminated", "is_first")] == [
        5,
        1,
        1,
    ]


def test_area_resizing_weighs_pixels_by_their_overlap():
    atari = pytest.importorskip("reverie.envs.atari")
    image = np.tile(np.uint8([0, 90, 180])[:, None, None], (1, 3, 1))
    assert atari.area_resized(image, 2)[..., 0].tolist() == [[30, 30], [150, 150]]


@pytest.mark.slow
def test_the_preset_trains_on_a_game_from_the_command_line(tmp_path, capsys):
    pytest.importorskip("ale_py")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in TINY_STORM.items()]
    flags += ["--steps=50", "--train-ratio=4", "--time-limit=20", "--eval-episodes=1", "--image-size=16", "--json"]
    flags += ["--no-report"]
    assert main(["train", "atari/pong", "--preset=atari100k", f"--out={tmp_path}", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["updates"] >= 3
    policy = reverie.load_policy(tmp_path)
    frames, key = np.zeros((64, 16, 16, 3), np.uint8), jax.random.key(1)
    _, state = policy.step(policy.initial_state(64), frames, key=key)
    actions, state = policy.step(state, frames, key=key, is_first=np.arange(64) > 0)
    assert state.latent.frames.tolist() == [2] + [1] * 63
    assert len(set(actions)) == 6  # with no history, it acts at random
