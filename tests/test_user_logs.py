"""Logs as people keep them, and files that must not be trusted."""

import json
from functools import reduce
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
import pandas as pd
import pytest
from generated import nested_spaces
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from hypothesis import given, settings
from hypothesis import strategies as st
from logs import QUICK_OFFLINE, assert_reads_as, corridor, counting, without
from tasks import Counter, Gate

import reverie
from reverie import ReverieError, load_dataset
from reverie.cli import main

TRUTH = counting((4, 5, 3), (True, False, True))
plans = st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1, max_size=4)


def table_of(truth):
    columns = {
        f"{name}_{i}": truth[key][:, i]
        for name, key in (("obs", "observations"), ("next_obs", "next_observations"))
        for i in range(2)
    }
    return pd.DataFrame(
        columns | {"action": truth["actions"][:, 0]} | without(truth, "observations", "next_observations", "actions")
    )


@settings(max_examples=25)
@given(nested_spaces, nested_spaces, plans)
def test_generated_datasets_survive_every_writer(observation_space, action_space, plan):
    truth, arrays = counting(*zip(*plan, strict=True)), {}
    for name, space, extra in (("observations", observation_space, len(plan)), ("actions", action_space, 0)):
        (batch := batch_space(space, len(truth["rewards"]) + extra)).seed(0)
        arrays[name] = batch.sample()
    arrays |= without(truth, "observations", "next_observations", "actions")
    data = load_dataset(arrays, observation_space=observation_space, action_space=action_space)
    with TemporaryDirectory() as folder:
        for name in ("minari-v0", "one.h5", "own.npz"):
            reverie.save_dataset(data, Path(folder, name))
            again = load_dataset(Path(folder, name))
            np.testing.assert_equal((again.transitions(), again.episodes), (data.transitions(), data.episodes))
            assert (again.observation_space, again.action_space) == (data.observation_space, data.action_space)


@settings(max_examples=15)
@given(plans)
def test_generated_datasets_survive_every_reader(plan):
    truth = counting(*zip(*plan, strict=True))
    with TemporaryDirectory() as name:
        (table := table_of(truth)).to_csv((folder := Path(name)) / "log.csv", index=False)
        table.to_csv(folder / "log.tsv", sep="\t", index=False)
        table.to_parquet(folder / "log.parquet")
        table.to_json(folder / "log.jsonl", orient="records", lines=True)
        np.savez(folder / "log.npz", **truth)
        (folder / "log").mkdir()
        with h5py.File(folder / "log.h5", "w") as file:
            for key, array in truth.items():
                file[key] = array
                np.save(folder / "log" / key, array)
        for path in folder.iterdir():
            assert_reads_as(load_dataset(path, action_kind="continuous"), truth, final_observations=True)


def test_actions_that_are_words_are_numbered_alike_in_every_file(tmp_path):
    words = ["Right", "right ", "None", "Right"] * 2 + ["right.", "\uff32ight", "None", "Right"]
    table_of(TRUTH).assign(action=words).to_csv(tmp_path / "1.csv")
    table_of(TRUTH).assign(action="left").to_csv(tmp_path / "2.csv")
    data = load_dataset(tmp_path)
    assert (data.action_labels, data.action_space) == (("left", "None", "Right"), spaces.Discrete(3))
    assert data.actions.tolist() == [2, 2, 1, 2] * 3 + [0] * 12
    ordered = load_dataset(tmp_path, action_labels=["right", "up", "none", "left"])
    assert ordered.actions.tolist() == [0, 0, 2, 0] * 3 + [3] * 12
    for name in ("again.npz", "again.h5"):
        reverie.save_dataset(ordered, tmp_path / "saved" / name)
        again = load_dataset(tmp_path / "saved" / name)
        assert (again.action_labels, again.actions.tolist()) == (ordered.action_labels, ordered.actions.tolist())
    with pytest.raises(ReverieError, match="the action 'left', and action_labels does not"):
        load_dataset(tmp_path, action_labels=["right", "none"])
    table_of(TRUTH).assign(action=["o.5"] + ["0.5"] * 11).to_csv(tmp_path / "slip.csv")
    with pytest.raises(ReverieError, match=r"line 2: 'action' is 'o\.5'"):
        load_dataset(tmp_path / "slip.csv")


def with_final_rows(alignment, filler):
    """`TRUTH` with a row for every observation, as Dreamer and RLDS store it."""
    lasts = np.flatnonzero(TRUTH["terminations"] | TRUTH["truncations"]) + 1
    firsts = np.append(0, lasts[:-1])

    def padded(name, value, places):
        return np.insert(TRUTH[name], places, value, 0)

    is_last = np.insert(np.zeros(12, bool), lasts, True)
    return {
        "observation": padded("observations", TRUTH["next_observations"][lasts - 1], lasts),
        "action": padded("actions", filler, firsts if alignment == "arrival" else lasts),
        "reward": padded("rewards", filler, lasts if alignment == "departure" else firsts),
        "is_first": np.roll(is_last, 1),
        "is_last": is_last,
        "is_terminal": np.insert(np.zeros(12, bool), lasts, TRUTH["terminations"][lasts - 1]),
    }


@pytest.mark.parametrize("alignment", ["departure", "mixed", "arrival"])
def test_rows_that_hold_what_led_to_them(alignment):
    assert_reads_as(load_dataset(with_final_rows(alignment, np.nan)), TRUTH, final_observations=True)
    assert_reads_as(load_dataset(with_final_rows(alignment, 0), alignment=alignment), TRUTH, final_observations=True)
    if alignment == "departure":
        assert_reads_as(load_dataset(with_final_rows(alignment, 0)), TRUTH, final_observations=True)
    else:
        with pytest.raises(ReverieError, match="Give --alignment"):
            load_dataset(with_final_rows(alignment, 0))


@pytest.mark.parametrize("alignment", ["departure", "arrival"])
def test_files_of_one_episode_are_judged_together(alignment):
    rows = with_final_rows(alignment, 0)
    files = [{name: x[episode] for name, x in rows.items()} for episode in np.split(np.arange(15), [5, 11])]
    if alignment == "departure":
        assert_reads_as(load_dataset(files), TRUTH, final_observations=True)
    else:
        with pytest.raises(ReverieError, match="Give --alignment"):
            load_dataset([without(file, "is_first", "is_terminal", "is_last") for file in files])


@pytest.mark.parametrize("ids", [True, False])
def test_padding_after_an_ending_is_dropped(ids):
    lasts = np.repeat(np.flatnonzero(TRUTH["terminations"] | TRUTH["truncations"]), [3, 2, 4])
    logs = {
        name: np.insert(x, lasts + 1, x[lasts] if x.dtype == bool else 0, 0)
        for name, x in without(TRUTH, "next_observations").items()
    }
    assert_reads_as(
        load_dataset(logs | ({"episode": np.arange(21) // 7} if ids else {})), TRUTH, final_observations=False
    )


def test_shuffled_rows_with_one_time_twice_are_refused():
    table = table_of(TRUTH).drop(columns=["next_obs_0", "next_obs_1"]).assign(time=[*range(11), 10])
    with pytest.raises(ReverieError, match="the same 'time'"):
        load_dataset(table[::-1])


@pytest.mark.parametrize(("env", "endings"), [("Pendulum-v1", None), ("CartPole-v1", "terminal")])
def test_resets_that_nothing_marks_are_asked_about(env, endings, tmp_path):
    steps = reverie.collect(env, policy="random", steps=2000, quiet=True).transitions()
    logs = {"observations": steps.observations, "actions": steps.actions, "rewards": steps.rewards}
    with pytest.raises(ReverieError, match="--jumps resets"):
        reverie.train_offline(logs, out=tmp_path)
    found, real = (
        load_dataset(logs, jumps="resets", endings=endings).endings[:-1] > 0,
        (steps.terminated | steps.truncated)[:-1],
    )
    assert not (found & ~real).any() and found.sum() >= 0.9 * real.sum()
    assert load_dataset(logs, jumps="real").doubt is None


@pytest.mark.parametrize("files", [1, 3])
def test_lerobot(files, tmp_path):
    episode, frame = (TRUTH["observations"] - 0.5).astype(int).T
    table = pd.DataFrame(
        {"observation.state": list(TRUTH["observations"]), "action": list(TRUTH["actions"]), "timestamp": frame / 30}
    )
    table = table.assign(frame_index=frame, episode_index=episode, index=range(12), task_index=0)
    table["observation.images.top"] = [{"bytes": b"\x89PNG", "path": "frame.png"}] * 12
    table["next.reward"], table["next.done"] = TRUTH["rewards"], frame >= np.bincount(episode)[episode] - 2
    for path in ("meta/info.json", "meta/episodes.jsonl", "data/chunk-000/.keep"):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text("{}")
    for index, part in table.groupby(episode % files):
        part.to_parquet(tmp_path / f"data/chunk-000/episode_{index:06}.parquet", index=False)
    ends = TRUTH["terminations"] | TRUTH["truncations"]
    truth = TRUTH | {"terminations": ends & False, "truncations": ends}
    assert_reads_as(load_dataset(tmp_path, endings="time-limit"), truth, final_observations=False)


def test_a_folder_for_each_episode_in_another_encoding(tmp_path):
    for index, part in table_of(TRUTH).groupby("obs_0"):
        (tmp_path / f"run {4 * index}").mkdir()
        part.to_csv(tmp_path / f"run {4 * index}/log.txt", sep="\t", encoding="utf-16", index=False)
    (tmp_path / "README.txt").write_text("Three runs.")
    with pytest.raises(ReverieError, match="--encoding"):
        load_dataset(tmp_path)
    assert_reads_as(load_dataset(tmp_path, encoding="utf-16"), TRUTH, final_observations=True)


@pytest.mark.parametrize("kind", ["link", "virtual", "raw", "symbolic"])
def test_nothing_is_followed_out_of_a_dataset(kind, tmp_path):
    (folder := tmp_path / "logs").mkdir()
    with h5py.File(secret := tmp_path / "secret.h5", "w") as file:
        file.update(TRUTH)
    with h5py.File(folder / "log.h5", "w") as file:
        file.update(without(TRUTH, "rewards"))
        if kind == "link":
            file["elsewhere"], file["rewards"] = h5py.ExternalLink(secret, "/"), h5py.SoftLink("/elsewhere/rewards")
        elif kind == "virtual":
            layout = h5py.VirtualLayout((12,), "f4")
            layout[:] = h5py.VirtualSource(secret, "rewards", (12,))
            file.create_virtual_dataset("rewards", layout)
        elif kind == "raw":
            file.create_dataset("rewards", (12,), "u1", external=[(str(secret), 0, 12)])
        else:
            (folder / "more.h5").symlink_to(secret)
    with pytest.raises(ReverieError, match="never followed"):
        load_dataset(folder)


def test_input_past_the_limits_is_refused(tmp_path):
    (tmp_path / "wide.csv").write_text((",".join(f"obs_{index}" for index in range(30_000)) + "\n") * 2)
    with (tmp_path / "long.csv").open("wb") as long, (tmp_path / "huge.csv").open("wb") as huge:
        long.truncate(2**25), huge.truncate(10**11)
    with h5py.File(tmp_path / "hollow.h5", "w") as hollow, h5py.File(tmp_path / "loop.h5", "w") as loop:
        hollow["actions"] = loop["actions"] = np.zeros(3)
        hollow.create_dataset("observations", (10**13, 4), "f4", chunks=(10, 4))
        group = loop.create_group("observations")
        group["again"] = group
    for name, message in {
        "wide.csv": "columns",
        "long.csv": "in a line",
        "huge.csv": "bytes",
        "hollow.h5": "memory",
        "loop.h5": "nesting",
    }.items():
        with pytest.raises(ReverieError, match=message):
            load_dataset(tmp_path / name)
    with pytest.raises(ReverieError, match="nesting"):
        load_dataset(TRUTH | {"observations": reduce(lambda x, _: {"a": x}, range(70), TRUTH["observations"])})


def test_an_offline_policy_obeys_logged_masks(tmp_path):
    data = reverie.collect(Gate, policy="random", steps=300, quiet=True)
    run = reverie.train_offline(data, out=tmp_path, **QUICK_OFFLINE)
    assert reverie.evaluate(run, Gate, episodes=30).lengths.tolist() == [7] * 30  # it raises on a barred action


def test_inspect_names_what_looks_wrong_in_logs():
    logs = without(corridor(), "terminations", "truncations") | {
        "done": corridor()["terminations"] | corridor()["truncations"]
    }
    logs |= {name: np.hstack([logs[name], 0 * logs[name]]) for name in ("observations", "next_observations")}
    logs["next_observations"][3, 0] += 1
    found = reverie.inspect(logs, action_bounds=(-0.5, 0.5))
    notes = " ".join(found["notes"])
    assert all(
        part in notes
        for part in ("outside the bounds", "differ from the following", "Entries [1]", "read as time limits")
    )
    assert 10 < found["cost"]["core_seconds"] < 300 and found["cost"]["memory_bytes"] > 1e8


class Sloppy(Counter):
    observation_space = spaces.Box(0, 2, (1,))


def test_inspect_names_what_looks_wrong_in_an_environment(capsys):
    flags = ["--env-kwargs", '{"terminal": true}', "--steps=8320", "--no-measure", "--json"]
    assert main(["inspect", "test_user_logs:Sloppy", *flags]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["mean_return"], found["length_range"], found["cost"]["updates"]) == (6, [3, 3], 1000)
    assert [
        part in note
        for part, note in zip(("left their declared", "after exactly 3 steps"), found["notes"], strict=True)
    ] == [True] * 2
