"""The logs of the offline benchmark. Those that are not public files are recorded here, from seed 0."""

from typing import NamedTuple

import reverie


class Log(NamedTuple):
    env: str
    source: str | dict
    """A file under the folder of public data, or the options of `reverie.collect`."""
    task: dict
    """What a user would state, because the log does not show it."""
    held_out: bool = False


RANDOM_AND_EXPERT = {
    "Pendulum-v1": (-1224, -150),
    "CartPole-v1": (22, 500),
    "Acrobot-v1": (-499, -80),
    "Hopper-v5": (-20, 3234),  # this and the next are D4RL's
    "HalfCheetah-v5": (-280, 12135),
}
LOGS = {
    "pendulum-random": Log("Pendulum-v1", "d3rlpy/pendulum_random_v1.1.0.h5", {"horizon": 200}),
    "cartpole-random": Log("CartPole-v1", "d3rlpy/cartpole_random_v1.1.0.h5", {"horizon": 500}),
    "pendulum-expert": Log("Pendulum-v1", "imitation/pendulum_final.npz", {}),
    "acrobot-mixed": Log("Acrobot-v1", {"steps": 20_000, "train_steps": 150_000}, {"horizon": 500}),
    "hopper-medium": Log("Hopper-v5", {"steps": 200_000, "train_steps": 600_000, "checkpoints": 1}, {"horizon": 1000}),
    "pendulum-mixed": Log("Pendulum-v1", {"steps": 2000}, {}, held_out=True),
    "cartpole-expert": Log(
        "CartPole-v1", {"steps": 10_000, "train_steps": 300_000, "checkpoints": 1}, {}, held_out=True
    ),
    "cheetah-medium": Log(
        "HalfCheetah-v5", {"steps": 1_000_000, "train_steps": 2_000_000, "checkpoints": 1}, {}, held_out=True
    ),
}


def path_of(name, public, folder):
    log = LOGS[name]
    if isinstance(log.source, str):
        return public / log.source
    if not (path := folder / f"{name}.npz").exists():
        reverie.collect(log.env, out=path, quiet=True, **log.source)
    return path


def normalised(name, returns):
    random, expert = RANDOM_AND_EXPERT[LOGS[name].env]
    return 100 * (returns - random) / (expert - random)
