import json
from functools import reduce

import numpy as np
import pytest
from generated import nested_spaces
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from hypothesis import given

from reverie import ReverieError
from reverie.core.codecs import ActionCodec, Codecs, ObservationCodec
from reverie.core.spaces import describe, rebuild


@given(nested_spaces)
def test_any_encoded_action_decodes_into_the_space(space):
    codec = ActionCodec(space)
    actions = codec.decode(2 * np.random.default_rng(0).standard_normal((5, codec.layout.width), np.float32))
    assert len(actions) == 5
    assert all(space.contains(action) for action in actions)


@given(nested_spaces)
def test_observations_fill_their_layout(space):
    space.seed(0)
    codec = ObservationCodec(space)
    encoded = codec.encode([space.sample() for _ in range(4)])
    counts = [count for _, columns in codec.layout.classes for count in columns]
    reals = sum(size for _, size in codec.layout.reals)
    expected = {"reals": (4, reals), "classes": (4, len(counts))}
    assert {name: x.shape for name, x in encoded.items()} == {n: shape for n, shape in expected.items() if shape[1]}
    if counts:
        assert ((encoded["classes"] >= 0) & (encoded["classes"] < counts)).all()


@given(nested_spaces)
def test_spaces_survive_json(space):
    assert rebuild(json.loads(json.dumps(describe(space)))) == space


def test_actions_are_clipped_and_mapped_linearly():
    codec = ActionCodec(
        spaces.Tuple([spaces.Discrete(3, start=5), spaces.Box(np.zeros(2), np.array([10, 4]), dtype=float)])
    )
    ((choice, values),) = codec.decode(np.array([[0.5, -3.0, 0, 0, 1]]))
    assert (choice, type(choice), values.tolist()) == (7, int, [7.5, 0])


def test_entries_are_in_alphabetical_order():
    box = spaces.Box(-9, 9, (1,))
    encoded = ObservationCodec(spaces.Dict([("b", box), ("a", box)])).encode([{"b": [2], "a": [1]}])
    assert encoded["reals"].tolist() == [[1, 2]]


@pytest.mark.parametrize("shape", [(64, 64, 3), (84, 84, 1), (72, 96, 3), (63, 64, 4)])
def test_images_are_read_alike_with_channels_first_or_last(shape):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    last, first = (
        ObservationCodec(spaces.Box(0, 255, frame.shape, np.uint8)).encode([frame])["image"]
        for frame in (image, image.transpose(2, 0, 1))
    )
    assert last.shape == (1, 64, 64, shape[2])
    np.testing.assert_array_equal(last, first)
    assert last.mean() == pytest.approx(image.mean(), abs=1)


@pytest.mark.parametrize("space", [spaces.Box(0, 1, (5, 5, 5)), spaces.Box(0, 255, (7, 7, 3), np.uint8)])
def test_small_grids_are_vectors_and_keep_their_values(space):
    value = space.sample()
    np.testing.assert_array_equal(ObservationCodec(space).encode([value])["reals"], value.reshape(1, -1))


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"q": np.zeros(3), "n": 0}, r"'q' has shape \(3,\), but its space declares shape \(2,\)"),
        ({"q": [0, [1, 2]], "n": 0}, "'q' is missing or is not a numeric array"),
        ({"n": 0}, "'q' is missing"),
        ({"q": [0, np.nan], "n": 0}, "'q' holds NaN"),
        ({"q": [0, 0], "n": 2}, "'n' lies outside"),
    ],
)
def test_a_bad_observation_is_named(observation, message):
    with pytest.raises(ReverieError, match=message):
        ObservationCodec(spaces.Dict(q=spaces.Box(-1, 1, (2,)), n=spaces.Discrete(2))).encode([observation])


def test_unsupported_spaces_are_refused_by_name():
    with pytest.raises(ReverieError, match="'mission' is a Text space"):
        ObservationCodec(spaces.Dict(mission=spaces.Text(9)))
    with pytest.raises(ReverieError, match="levels of nesting"):
        ActionCodec(reduce(lambda space, _: spaces.Tuple([space]), range(70), spaces.Discrete(2)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_unbounded_actions_are_finite_and_span_ten(dtype):
    top = np.finfo(dtype).max
    space = spaces.Box(
        np.array([-np.inf, 5, -np.inf, -top, 1], dtype), np.array([np.inf, np.inf, 0, top, 3], dtype), dtype=dtype
    )
    codec, encoded = ActionCodec(space), np.repeat([[-1], [0.2], [1]], 5, 1)
    actions = np.array(codec.decode(encoded))
    np.testing.assert_allclose(actions[[0, 2]], [[-10, 5, -10, -10, 1], [10, 15, 0, 10, 3]], atol=0.02)
    np.testing.assert_allclose(codec.to_vectors(actions), encoded, atol=1e-6)


@given(nested_spaces)
def test_members_survive_both_codecs(space):
    space.seed(0)
    members, (observations, actions) = [space.sample() for _ in range(4)], Codecs.of(space, space)
    batch = concatenate(space, members, create_empty_array(space, 4))
    for decoded in (observations.decode(observations.encode(members)), actions.decode(actions.to_vectors(batch))):
        assert all(map(space.contains, decoded))
        for ours, theirs in zip(decoded, members, strict=True):
            np.testing.assert_allclose(spaces.flatten(space, ours), spaces.flatten(space, theirs), atol=1e-4)


@pytest.mark.parametrize("shape", [(32, 32), (32, 32, 3), (3, 32, 32), (40, 32, 32), (4, 32, 32, 1)])
def test_cameras_of_any_layout_and_scale_come_back_as_they_were(shape):
    space = spaces.Dict(eye=spaces.Box(0, 255, shape, np.uint8), depth=spaces.Box(-1, 1, (1, 32, 32)))
    codec, member = ObservationCodec(space, image_size=32), space.sample()
    (decoded,) = codec.decode(encoded := codec.encode([member]))
    assert encoded["image"].shape == (1, 32, 32, 1 + np.prod(shape) // 32**2)
    np.testing.assert_array_equal(decoded["eye"], member["eye"])
    np.testing.assert_allclose(decoded["depth"], member["depth"], atol=1 / 254)


def test_an_image_on_another_scale_than_declared_is_refused():
    with pytest.raises(ReverieError, match="holds fractions"):
        ObservationCodec(spaces.Box(0, 255, (16, 16), np.uint8)).encode([np.full((16, 16), 0.5)])
