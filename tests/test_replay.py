import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from reverie.envs.stream import Step
from reverie.online.replay import PARTS, Replay, Row

LENGTH = 4


def row(number, is_first=False, terminated=False):
    """Row `number` of two streams. Every value is the row's number, plus 1000 in the second stream."""
    values = np.array([[number], [number + 1000]], np.float32)
    step = Step({"reals": values}, values[:, 0], np.full(2, is_first), np.full(2, terminated), np.zeros(2, bool))
    return Row(step, values, {"h": values})


def filled(count, rows=100):
    replay = Replay(row(0), rows, LENGTH)
    for number in range(count):
        replay.add(row(number))
    return replay


def column(replay, name):
    return np.concatenate([replay.snapshot()[f"{name}/{part}"] for part in range(PARTS)])


def sample(replay, size=400):
    return replay.sample(size, np.random.default_rng(0))


@given(st.integers(5, 40), st.integers(5, 15))
def test_samples_are_exactly_the_unbroken_windows_of_the_newest_rows(count, rows):
    replay = filled(count, rows)
    batch, _ = sample(replay)
    context = batch.memory["h"][:, 0]
    expected = {start + offset for start in range(max(0, count - rows), count - LENGTH) for offset in (0, 1000)}
    assert set(context) == expected
    assert len(replay) == len(expected)
    np.testing.assert_array_equal(batch.steps.reward, context + 1 + np.arange(LENGTH)[:, None])
    np.testing.assert_array_equal(batch.previous_actions[..., 0], batch.steps.observation["reals"][..., 0] - 1)


def test_fresh_items_come_first_oldest_first_and_once():
    replay = filled(16)
    assert sample(replay, 4)[0].memory["h"][:, 0].tolist() == [1, 1001, 6, 1006]
    assert sample(replay, 2)[0].memory["h"][:, 0].tolist() == [11, 1011]
    assert len(replay.snapshot()["queue"]) == 0


def test_refresh_overwrites_the_trained_steps_and_not_the_context():
    replay = filled(8)
    _, places = sample(replay, 1)  # from the queue: rows 1 to 5 of the first stream
    replay.refresh(places, {"h": -np.arange(1, 5).reshape(4, 1, 1)})
    memory = column(replay, "memory/h")[..., 0]
    assert memory[:, 0].tolist() == [0, 1, -1, -2, -3, -4, 6, 7]
    assert memory[:, 1].tolist() == list(range(1000, 1008))


def test_endings():
    """A restart marks the row before it as truncated, unless that was terminal. A final row has no action."""
    replay = filled(2)
    for number, flags in enumerate([{"is_first": True}, {"terminated": True}, {"is_first": True}], 2):
        replay.add(row(number, **flags))
    assert column(replay, "step/truncated")[:, 0].tolist() == [False, True, False, False, False]
    assert column(replay, "action")[2:, 0, 0].tolist() == [2, 0, 4]


@given(st.integers(0, 30), st.integers(5, 15), st.integers(5, 25))
def test_a_snapshot_restores_into_a_ring_of_any_length(count, rows, new_rows):
    restored = filled(0, new_rows)
    restored.restore(filled(count, rows).snapshot())
    for number in range(count, count + 5):
        restored.add(row(number))
    batch, _ = sample(restored, 800)
    context = batch.memory["h"][:, 0]
    assert set(context % 1000) == set(range(max(0, count - rows, count + 5 - new_rows), count + 1))
    np.testing.assert_array_equal(batch.steps.reward[-1], context + LENGTH)
