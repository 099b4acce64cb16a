"""Acting, replay and the update, as the trainer joins them."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from tiny import NO_LEAN, TINY, learner_and_state, random_batch, task_for

from reverie.api.agents import build_agent, build_algorithm, task_of
from reverie.core import distributions
from reverie.core.codecs import Codecs
from reverie.core.layouts import ActionLayout, ObservationLayout
from reverie.core.trees import named_arrays
from reverie.envs.config import EnvConfig
from reverie.envs.source import EnvSource
from reverie.envs.stream import EnvStream
from reverie.online.presets import resolve
from reverie.online.trainer import Trainer
from reverie.online.vectors import VectorDecoder, vector_inputs


def test_an_update_infers_the_states_that_acting_did_and_writes_them_back(monkeypatch, tmp_path):
    """With no noise in the latents and weights that stand still, replay must give back what acting stored."""
    monkeypatch.setattr(distributions, "draw_classes", lambda probs, key: probs.argmax(1))
    config = resolve(TINY | {"envs": 2, "optimism": "none"})
    with EnvSource("Pendulum-v1", EnvConfig(time_limit=5)).batch(2) as envs:
        stream = EnvStream(envs, 64, 0)
        task = task_of(config, stream.codecs)
        agent = build_agent(config, task, np.random.default_rng(0))
        trainer = Trainer(build_algorithm(config), agent, task, stream.example, config, tmp_path)
        for count in range(30):
            trainer.act(*stream.tick(trainer.actions, limit=2)[:2], count)

    def stored():
        return np.concatenate([x for name, x in trainer.replay.snapshot() if name.endswith("/h")])

    acted = stored()
    trainer.update(*trainer.sample(), NO_LEAN, progress=0.0)
    assert acted.std() > 0.01
    np.testing.assert_allclose(stored(), acted, atol=1e-5)
    trainer.update(*trainer.sample(), NO_LEAN, progress=0.0)  # now the weights have moved
    assert np.abs(stored() - acted).max() > 1e-4


def test_the_default_decoder_starts_at_the_colour_of_the_first_frames():
    layout, frames = ObservationLayout(image=(16, 16, 3)), np.full((2, 16, 16, 3), (51, 102, 204), np.uint8)
    agent = build_agent(resolve(TINY), task_for(resolve(TINY), layout, ActionLayout(reals=1)), None, {"image": frames})
    np.testing.assert_allclose(jax.nn.sigmoid(agent.model.image_decoder.out.bias), [0.2, 0.4, 0.8], rtol=1e-5)


def test_entries_with_narrow_bounds_are_magnified_for_the_networks_and_predicted_in_their_own_units():
    space = spaces.Box(np.float32([-0.01, 0, -8, -np.inf, 0]), np.float32([0.005, 0.5, 8, np.inf, 0]))
    codecs, seen = Codecs.of(space, spaces.Discrete(2), 64), {"reals": np.float32([[0.005, 0.25, 4, 0.1, 0]])}
    assert task_of(resolve({"preset": "dmc-proprio"}), codecs).observations.gains == ()
    layout = task_of(resolve({}), codecs).observations
    inputs = vector_inputs(seen, layout)
    np.testing.assert_allclose(inputs[:, 0], np.log1p([0.5, 0.5, 4, 0.1, 0]), rtol=1e-5)
    decoder, features = VectorDecoder(layout, 1, 2, 1, None), np.zeros((1, 1), np.float32)
    decoder.reals[0].bias[:] = inputs[:, 0]
    np.testing.assert_allclose(decoder.predict(features)["reals"], seen["reals"], rtol=1e-5)
    assert decoder.losses(features, seen)["observation"] == 0


def test_the_rate_decays_with_the_budget():
    learner, state = learner_and_state(optimism="none", learning_rate=0.01, learning_rate_decay=0.8)
    update, before = jax.jit(learner.update), named_arrays(state.agent)["critic/out/bias"]
    for progress, rate in [(0.0, 0.01), (0.5, 0.006)]:
        after = update(state, random_batch(), NO_LEAN, progress, jax.random.key(0))[0].agent.critic.out.bias
        assert np.abs(after - before).max() == pytest.approx(rate, rel=1e-3)  # LaProp's first step is the rate
