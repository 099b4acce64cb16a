import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from logs import assert_reads_as, counting

from reverie import ReverieError, load_dataset
from reverie.data.formats import tables
from reverie.data.names import recognise

TRUTH = counting()
FRAME = pd.DataFrame(
    {
        **{f"obs_{index}": TRUTH["observations"][:, index] for index in (1, 0)},
        **{"action": TRUTH["actions"][:, 0], "reward": TRUTH["rewards"]},
        **{"terminated": TRUTH["terminations"], "truncated": TRUTH["truncations"]},
    }
)
CLEAN = FRAME.to_csv(index=False)
NUMBERED = FRAME.assign(episode=TRUTH["observations"][:, 0].astype(int), step=TRUTH["observations"][:, 1].astype(int))


def load_text(text, folder, **options):
    (folder / "log.csv").write_text(text, newline="")
    return load_dataset(folder / "log.csv", **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.upper(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " "),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("\n", "\n\n,,,,,\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("True", "yes").replace("False", "no"),
        "Rig 4, action and reward log\n\n" + CLEAN,
        FRAME.to_csv(),
        FRAME.to_csv(index=False, quoting=1),
        NUMBERED.sort_values(["step", "episode"]).to_csv(index=False),
        FRAME.drop(columns=["obs_0", "obs_1"]).assign(state=list(TRUTH["observations"])).to_csv(index=False),
    ],
    ids=lambda text: repr(text[:24]),
)
def test_files_as_people_save_them(text, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "CHUNK_ROWS", 4)
    assert_reads_as(load_text(text, tmp_path), TRUTH, final_observations=False)


def test_frames_and_parquet(tmp_path):
    vectors = FRAME.drop(columns=["obs_0", "obs_1"]).assign(observation=list(TRUTH["observations"]))
    vectors.assign(next_observation=list(TRUTH["next_observations"])).to_parquet(tmp_path / "log.parquet")
    assert_reads_as(load_dataset(tmp_path / "log.parquet"), TRUTH, final_observations=True)
    assert_reads_as(load_dataset(NUMBERED.set_index(["episode", "step"])), TRUTH, final_observations=False)


def test_a_closing_row_holds_the_final_observation():
    lasts = np.flatnonzero(TRUTH["terminations"] | TRUTH["truncations"])
    finals = pd.DataFrame(TRUTH["next_observations"][lasts], lasts + 0.5, ["obs_0", "obs_1"])
    assert_reads_as(load_dataset(pd.concat([FRAME, finals]).sort_index()), TRUTH, final_observations=True)


@pytest.mark.parametrize(
    ("names", "observations", "following", "actions"),
    [
        ("Action_0 Old0 Old1 Observation_0 Observation_1 Done", "Old0 Old1", "Observation_0 Observation_1", "Action_0"),
        ("s10 s2 a next_s2 next_s10 r", "s2 s10", "next_s2 next_s10", "a"),
        ("timestamp x v action next_v next_x reward log_prob", "x v", "next_x next_v", "action"),
        ("s v action", "s v", "", "action"),
        ("obs act obs2 rew", "obs", "obs2", "act"),
        ("state_x state_y action_left action_right action_mask", "state_x state_y", "", "action_left action_right"),
        ("observation.state action frame_index next.reward", "observation.state", "", "action"),
    ],
)
def test_names(names, observations, following, actions):
    roles = recognise(names.split(), None, rest_are_observations=True)
    found = [" ".join(roles.get(role, ())) for role in ("observations", "next_observations", "actions")]
    assert found == [observations, following, actions]


def test_own_names_are_mapped(tmp_path):
    text = CLEAN.replace("action", "Force").replace("reward", "gain")
    with pytest.raises(ReverieError, match=r"No actions .* --columns actions="):
        load_text(text, tmp_path)
    assert_reads_as(load_text(text, tmp_path, columns={"actions": "force", "rewards": "gain"}), TRUTH, False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("title\nx,action,reward\n1,0,1\n\n2,1,oops\n", "line 5: 'reward' is 'oops'"),
        ("x,y,action\n1,2,0\n1,,0\n3,4,1\n", "line 3: 'y' is empty"),
        ("x,action\n1,0\n2,\n3,1\n", "line 3: 'action' is empty"),
        ("x;action\n1,234;0\n2;1\n", "line 2: 'x' is '1,234'. Its comma could mark decimals or thousands"),
        ("x,action\n1,5,0\n2,5,1\n", "more cells than the header"),
        ("x,action\n1,0\n2,5,1\n", "line 3"),
        ("x,x,action\n1,2,0\n", "two columns named 'x'"),
        ("x,action\n", "holds no steps"),
    ],
)
def test_faults_name_their_line(text, message, tmp_path):
    with pytest.raises(ReverieError, match=message):
        load_text(text, tmp_path)


@pytest.mark.parametrize("with_next", [True, False])
def test_the_reset_steps_of_a_vector_environment(with_next):
    envs, rows = gym.make_vec("CartPole-v1", 2), []
    observations, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(200):
        actions = envs.action_space.sample()
        following, *results, _ = envs.step(actions)
        rows += zip(range(2), observations, actions, following, *results, strict=True)
        observations = following
    frame = pd.DataFrame(rows, columns=["env_id", "obs", "action", "next_obs", "reward", "terminated", "truncated"])
    data = load_dataset(frame if with_next else frame.drop(columns="next_obs"))
    steps = data.transitions()
    assert np.abs(data.episodes.starts).max() < 0.05 and (steps.rewards == 1).all()
    assert data.num_episodes == frame.terminated.sum() == steps.terminated.sum()
    assert (np.abs(steps.next_observations[steps.terminated, 2]) > np.radians(12)).all()


@pytest.mark.parametrize(
    "columns",
    [
        {"time": NUMBERED.step + np.random.default_rng(0).uniform(0, 0.1, 10)},
        {"timestamp": [f"2027-01-02T10:00:0{second}" for second in range(10)]},
        {"time": [f"10:00:0{second}" for second in range(10)]},
        {"time": np.arange(10) / 10, "total_reward": 1, "epoch": 2, "remarks": "fine"},
    ],
    ids=str,
)
def test_clocks_and_bookkeeping_change_nothing(columns):
    frame = FRAME.rename(columns={"obs_0": "x", "obs_1": "y"})[["x", "y", *FRAME.columns[2:]]]
    assert_reads_as(load_dataset(frame.assign(**columns)), TRUTH, final_observations=False)


def test_no_transition_crosses_missing_rows():
    steps = load_dataset(NUMBERED.drop(index=5)).transitions()
    assert steps.has_next.tolist() == [True, True, False, True, False, True, False, True, False]


def test_the_tail_of_each_stream_is_unfinished():
    data = load_dataset(pd.concat([NUMBERED[:9].assign(env_id=stream) for stream in range(2)]))
    assert data.episode_lengths.tolist() == [3, 5, 3, 5]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME.assign(T=np.random.default_rng(0).normal(300, 5, 10)), "'T' is taken for the time"),
        (FRAME.assign(step=np.arange(10) // 3), "stream=NAME"),
        (FRAME.rename(columns={"action": "u"}).assign(a=1), "No actions are recognised"),
        (FRAME.assign(episode=[None, *"aaabbbccc"]), "row 0: 'episode' is empty"),
    ],
)
def test_ambiguous_tables_are_refused(frame, message):
    with pytest.raises(ReverieError, match=message):
        load_dataset(frame)
