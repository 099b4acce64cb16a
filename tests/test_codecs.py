import json

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from reverie import ReverieError
from reverie.core.codecs import ActionCodec, ObservationCodec
from reverie.core.spaces import describe, rebuild

shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
simple_spaces = st.one_of(
    st.builds(
        lambda low, span, shape, dtype: spaces.Box(low, low + span, shape, dtype),
        st.integers(-50, 50),
        st.integers(1, 50),
        shapes,
        st.sampled_from([np.float32, np.float64, np.int32]),
    ),
    st.builds(
        spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3), dtype=st.sampled_from([np.int64, np.int32])
    ),
    st.builds(spaces.MultiBinary, st.integers(1, 4)),
    st.lists(st.integers(1, 4), min_size=1, max_size=3).map(lambda n: spaces.MultiDiscrete(n, start=[-1] * len(n))),
)
nested_spaces = st.recursive(
    simple_spaces,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("zyx"), parts, min_size=1).map(spaces.Dict)
    ),
    max_leaves=5,
)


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
    with pytest.raises(ReverieError, match="unbounded"):
        ActionCodec(spaces.Box(0, np.inf, (1,)))
