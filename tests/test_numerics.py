"""Layers, distributions, returns and the optimiser against facts derived on paper."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reverie.core.convolutions import Conv, convolve
from reverie.core.distributions import Categorical, Joint, TwoHot, bounded_normal, categoricals
from reverie.core.layers import Pieces, initial_kernel, with_value
from reverie.core.optimisers import clip_by_tensor, laprop, scale_by_laprop
from reverie.core.returns import ReturnRange, lambda_returns
from reverie.online.dreamer.model import kl_losses

KEY = jax.random.key(0)


def test_initial_kernels_have_the_stated_variance_and_bound():
    kernel = initial_kernel(np.random.default_rng(0), (500, 400), fan_in=400, scale=0.5)
    assert kernel.std() == pytest.approx(0.5 / 20, rel=0.01)
    assert np.abs(kernel).max() == pytest.approx(2 * 1.1368 * 0.5 / 20, rel=1e-3)


def test_with_value_takes_the_value_of_one_argument_and_the_gradient_of_the_other():
    value, gradients = jax.value_and_grad(lambda x, y: with_value(3 * x, y) ** 2, (0, 1))(1.0, 5.0)
    assert (value, *gradients) == (25, 30, 0)


@pytest.mark.parametrize("channels", [3, 9])
def test_convolutions_on_cells_equal_their_definitions(channels):
    rng = np.random.default_rng(0)
    conv = eqx.tree_at(lambda conv: conv.bias, Conv(channels, 4, rng), rng.standard_normal(4, np.float32))
    images = rng.standard_normal((2, 6, 8, channels), np.float32)
    pooled = (convolve(images, conv.kernel) + conv.bias).reshape(2, 3, 2, 4, 2, 4).max((2, 4))
    upsampled = convolve(images.repeat(2, 1).repeat(2, 2), conv.kernel) + conv.bias
    np.testing.assert_allclose(conv.then_pool(images), pooled, atol=1e-5)
    np.testing.assert_allclose(conv.after_upsampling(images), upsampled, atol=1e-5)


def test_categorical_samples_follow_the_mixed_probabilities_independently():
    probs = np.array([[0.7, 0.3, 0.0], [0.1, 0.2, 0.7]])
    logits = jnp.tile(jnp.log(probs + 1e-30).reshape(6, 1), 200_000)
    samples = Categorical(logits, 3, uniform_mix=0.01).sample(KEY)
    mixed = 0.99 * probs + 0.01 / 3
    np.testing.assert_allclose(samples[:3] @ samples[3:].T / 200_000, np.outer(*mixed), atol=3e-3)
    assert samples[2].mean() == pytest.approx(0.01 / 3, rel=0.15)


def test_a_joint_distribution_lays_its_parts_end_to_end():
    normal = bounded_normal(jnp.zeros((1, 50_000)), jnp.full((1, 50_000), -2.0))  # standard deviation 0.55
    joint = Joint([normal, *categoricals(jnp.zeros((7, 50_000)), (2, 2, 3))])
    samples = joint.sample(KEY)
    np.testing.assert_allclose(samples.mean(1), [0, *[1 / 2] * 4, *[1 / 3] * 3], atol=0.01)
    entropy = 0.5 * np.log(2 * np.pi * np.e * 0.55**2) + np.log(2 * 2 * 3)
    np.testing.assert_allclose(joint.entropy(), entropy, rtol=1e-5)
    assert -joint.log_prob(samples).mean() == pytest.approx(entropy, abs=0.01)


def test_two_hot_predicts_exactly_zero_at_initialisation():
    assert not jax.jit(lambda logits: TwoHot(logits).mean())(jnp.zeros((255, 9))).any()


@given(st.floats(-(2.0**32), 2.0**32, width=32))
def test_the_minimiser_of_the_two_hot_loss_predicts_the_target(target):
    # dL/d(logits) = softmax - weights
    weights = 1 / 255 - jax.grad(lambda logits: TwoHot(logits).loss(jnp.array([target])).sum())(jnp.zeros((255, 1)))
    weights = jnp.where(weights > 1e-7, weights, 0)
    assert np.count_nonzero(weights) <= 2
    assert TwoHot(jnp.log(weights)).mean()[0] == pytest.approx(np.clip(target, -4.85165e8, 4.85165e8), 1e-5, 1e-6)


def test_only_the_dynamics_term_trains_the_prior_and_the_floor_is_per_step():
    q = jnp.array([[0.7, 0.34], [0.2, 0.33], [0.1, 0.33]])
    p = jnp.array([[0.05, 0.3], [0.05, 0.3], [0.9, 0.4]])  # the first step's divergence is above 1, the second's below

    def loss(logits):
        dynamics, representation = kl_losses(Categorical(jnp.log(q), 3), Categorical(logits, 3), free_nats=1.0)
        return jnp.sum(dynamics + 3 * representation)

    np.testing.assert_allclose(jax.grad(loss)(jnp.log(p)), (p - q) * np.array([1, 0]), atol=1e-6)


def test_lambda_returns_worked_example():
    rewards, discounts, values = (jnp.array(x)[:, None] for x in ([1.0, 2.0, 3.0], [0.5, 0.0, 0.5], [10.0, 20.0, 30.0]))
    # R_2 = 3 + 0.5 * 30; R_1 = 2, at an ending; R_0 = 1 + 0.5 * (0.75 * 10 + 0.25 * 2)
    np.testing.assert_allclose(lambda_returns(rewards, discounts, values, 0.25)[:, 0], [5, 2, 18])


def test_the_return_scale_moves_one_percent_and_never_magnifies():
    start = ReturnRange(jnp.zeros(()), jnp.zeros(()))
    assert start.updated(jnp.linspace(0, 1000, 101)).scale == pytest.approx(9)
    assert start.updated(jnp.linspace(0, 10, 101)).scale == 1


@given(st.lists(st.integers(-100, 100), min_size=1, max_size=12))
def test_percentiles_are_interpolated_linearly(values):
    moved = ReturnRange(0.0, 0.0).updated(jnp.array(values, float), rate=1.0)
    np.testing.assert_allclose([moved.low, moved.high], np.percentile(values, [5, 95]), atol=1e-4)


def test_pieces_are_clipped_as_one_tensor():
    weights = {"joint": Pieces((jnp.array([6.0]), jnp.array([8.0]))), "small": jnp.array([10.0])}
    gradients = {"joint": Pieces((jnp.array([30.0]), jnp.array([0.0]))), "small": jnp.array([2.0])}
    clipped, _ = clip_by_tensor(0.3).update(gradients, None, weights)
    np.testing.assert_allclose(np.concatenate(jax.tree.leaves(clipped)), [3, 0, 2], rtol=1e-6)


def test_laprop_applies_momentum_after_scaling():
    transform = scale_by_laprop()
    _, state = transform.update(jnp.array(100.0), transform.init(jnp.zeros(())))
    step, _ = transform.update(jnp.array(-1.0), state)
    second = -1 / np.sqrt((0.999 * 100**2 + 1) / 1.999)
    assert step == pytest.approx((0.9 * 1 + second) / 1.9, rel=1e-4)


def test_a_gradient_whose_square_underflows_takes_an_ordinary_step():
    transform = scale_by_laprop()
    step, _ = jax.jit(transform.update)(jnp.array([2e-18]), transform.init(jnp.zeros(1)))
    assert step[0] == pytest.approx(1, rel=0.01)


def test_the_rate_warms_up_from_zero():
    optimiser, weight, steps = laprop(learning_rate=1.0, warmup=2, clip=0.3), jnp.ones(1), []
    state = optimiser.init(weight)
    for _ in range(4):
        step, state = optimiser.update(jnp.full(1, 0.1), state, weight)
        steps.append(step[0])
    np.testing.assert_allclose(steps, [0, -0.5, -1, -1], rtol=1e-4)
