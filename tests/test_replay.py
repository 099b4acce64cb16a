from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reverie.envs.stream import Step
from reverie.online.budget import ReplayBudget
from reverie.online.config import RunConfig
from reverie.online.replay import Notes, Places, Replay, Row

LENGTH, BOTH = 4, np.ones(2, bool)
PLACES = {"memory": {}, "disk": {"replay_memory": 1e-9}, "device": {"replay_place": "device"}}


def row(numbers, is_first=False, terminated=False):
    """A row of two streams. Every value is the row's number, plus 1000 in the second stream."""
    values = (np.float32([0, 1000]) + np.float32(numbers))[:, None]
    step = Step({"reals": values}, values[:, 0], np.full(2, is_first), np.full(2, terminated), np.zeros(2, bool))
    return Row(step, values), {"h": values[None]}


@contextmanager
def filled(count, rows=100, place="memory", folder=None):
    example, memory = row(0)[0], {"h": np.zeros((2, 1), np.float32)}
    budget = ReplayBudget(example, memory, RunConfig(replay_capacity=2 * (rows - LENGTH), **PLACES[place]), LENGTH)
    assert budget.places == (place, place)
    with TemporaryDirectory() as scratch:
        tables = budget.tables(folder or Path(scratch))
        tables.log.span = 7
        with closing(Replay(example, memory, tables, LENGTH, online_queue=True)) as replay:
            for number in range(count):
                replay.add(*row(number), BOTH)
            yield replay


def sample(replay, size=400):
    return replay.sample(size, np.random.default_rng(0))


@pytest.mark.parametrize("place", PLACES)
@settings(max_examples=10)
@given(st.lists(st.booleans(), min_size=5, max_size=40), st.sampled_from([5, 9, 15]))
def test_samples_are_exactly_the_unbroken_windows_of_the_newest_rows(place, second_moves, rows):
    with filled(0, rows, place) as replay:
        counts = np.zeros(2, int)
        for moves in second_moves:
            replay.add(*row(counts), moved := np.array([True, moves]))
            counts += moved
        batch, _ = sample(replay)
    context = np.asarray(batch.memory["h"][:, 0])
    expected = {
        1000 * s + start for s, count in enumerate(counts) for start in range(max(0, count - rows), count - LENGTH)
    }
    assert set(context) == expected
    assert len(replay) == len(expected)
    np.testing.assert_array_equal(batch.steps.reward, context + 1 + np.arange(LENGTH)[:, None])
    np.testing.assert_array_equal(batch.previous_actions[..., 0], batch.steps.observation["reals"][..., 0] - 1)


def test_fresh_items_come_first_oldest_first_and_once():
    with filled(16) as replay:
        assert sample(replay, 4)[0].memory["h"][:, 0].tolist() == [1, 1001, 6, 1006]
        assert sample(replay, 2)[0].memory["h"][:, 0].tolist() == [11, 1011]
        assert len(dict(replay.snapshot())["queue"]) == 0


@pytest.mark.parametrize("place", PLACES)
def test_refresh_overwrites_the_trained_steps_and_not_the_context(place):
    with filled(8, place=place) as replay:
        _, places = sample(replay, 1)  # from the queue: rows 1 to 5 of the first stream
        replay.refresh(places, Notes({"h": -np.arange(1, 5, dtype=np.float32).reshape(4, 1, 1)}))
        stored = dict(replay.snapshot())
    assert stored["memory/0/h"].ravel().tolist() == [0, 1, -1, -2, -3, -4, 6, 7]
    assert stored["memory/1/h"].ravel().tolist() == list(range(1000, 1008))


def note_novelty(replay, rows, novelty):
    """Of the second step of sequences of the second stream."""
    notes = np.zeros((LENGTH, len(rows)))
    notes[1] = novelty
    replay.refresh(Places(np.array(rows), np.ones(len(rows), int)), Notes({}, notes))


@pytest.mark.parametrize("context", [0, 500, 995])
def test_a_novel_step_is_replayed_more_until_it_is_familiar(context, tmp_path):
    def showings(replay):
        return (sample(replay, 40_000)[0].steps.reward == 1000 + context + 2).any(0)

    with filled(1000, rows=2000, folder=tmp_path) as replay:
        sample(replay)  # empties the queue
        uniform = showings(replay)
        note_novelty(replay, [context, context], 1.0)
        stored, favoured = dict(replay.snapshot()), showings(replay)
        assert sample(replay, 40_000)[1].rows.min() == 0 and sample(replay, 40_000)[1].rows.max() == 995
        note_novelty(replay, [context], 0.01)
        np.testing.assert_array_equal(showings(replay), uniform)
    np.testing.assert_array_equal(favoured[:30_000], uniform[:30_000])
    assert favoured.sum() - uniform.sum() == pytest.approx(10_000 / 64, rel=0.25)
    with filled(0, rows=2000, folder=tmp_path) as restored:
        restored.restore(stored)
        np.testing.assert_array_equal(showings(restored), favoured)


def test_the_frontier_keeps_the_most_novel_steps():
    with filled(1000, rows=2000) as replay:
        for rows in np.random.default_rng(0).permutation(100).reshape(10, 10):
            note_novelty(replay, 10 * rows, 0.1 + rows / 200)
            sample(replay, 1)
        assert dict(replay.snapshot())["frontier"][:, 0].tolist() == list(range(992, 352, -10))


def test_the_frontier_forgets_what_replay_has_dropped():
    with filled(20, rows=20) as replay:
        note_novelty(replay, [0, 10], 1.0)
        for number in range(20, 25):
            replay.add(*row(number), BOTH)
        note_novelty(replay, [15], 0.0)
        assert dict(replay.snapshot())["frontier"][:, 0].tolist() == [12]


def test_a_step_at_an_end_that_the_notes_leave_out_stays_in_the_frontier():
    with filled(20) as replay:
        for context, novelty in [(5, 1.0), (6, 0.0)]:
            replay.refresh(Places(np.array([context]), np.array([1])), Notes({}, np.array([[novelty], [0.0]])))
            assert dict(replay.snapshot())["frontier"].tolist() == [[7, 1, 1.0]]


def test_endings():
    """A restart marks the row before it as truncated, unless that was terminal. A final row has no action."""
    with filled(2) as replay:
        for number, flags in enumerate([{"is_first": True}, {"terminated": True}, {"is_first": True}], 2):
            replay.add(*row(number, **flags), BOTH)
        batch, _ = sample(replay, 1)
    assert batch.steps.truncated[:, 0].tolist() == [True, False, False, False]
    assert (batch.previous_actions[:, 0, 0] % 1000).tolist() == [0, 1, 2, 0]


@settings(max_examples=15)
@given(st.integers(0, 30), st.integers(5, 15), st.integers(5, 25), st.sampled_from(["memory", "disk"]))
def test_a_snapshot_restores_anywhere_whatever_was_added_after_it(count, rows, new_rows, place):
    with TemporaryDirectory() as folder:
        with filled(count, rows, folder=Path(folder)) as replay:
            snapshot = dict(replay.snapshot())
            replay.tidy()
            assert len(list(Path(folder).iterdir())) <= 2 * (rows // 7 + 2)
            for _ in range(20):
                replay.add(*row(-5), BOTH)
        with filled(0, new_rows, place, Path(folder)) as restored:
            restored.restore(snapshot)
            for number in range(count, count + 5):
                restored.add(*row(number), BOTH)
            batch, _ = sample(restored, 800)
    context = batch.memory["h"][:, 0]
    assert set(context % 1000) == set(range(max(0, count - rows, count + 5 - new_rows), count + 1))
    np.testing.assert_array_equal(batch.steps.reward[-1], context + LENGTH)
