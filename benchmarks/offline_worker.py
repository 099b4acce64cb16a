"""Trains one of d3rlpy's algorithms for `offline.py`, in its own interpreter, and prints its learning curve.

The settings are d3rlpy's defaults, with scalers for the observations, actions and rewards. Evaluation is not timed.
"""

import json
import sys
import time

started = time.perf_counter()

import d3rlpy  # noqa: E402
import gymnasium as gym  # noqa: E402
import numpy as np  # noqa: E402
from d3rlpy import algos, preprocessing  # noqa: E402

path, name, env, seed, updates, episodes = sys.argv[1:]
answers, sys.stdout = sys.stdout, sys.stderr
d3rlpy.seed(int(seed))
dataset = d3rlpy.dataset.MDPDataset(**np.load(path))
envs = [gym.make(env) for _ in range(int(episodes))]
settings = {"observation_scaler": preprocessing.StandardObservationScaler()}
if isinstance(space := envs[0].action_space, gym.spaces.Box):
    settings["action_scaler"] = preprocessing.MinMaxActionScaler(space.low, space.high)
if name not in ("BC", "DiscreteBC"):
    settings["batch_size"] = 256
if name in ("IQL", "TD3PlusBC") and "Pendulum" in env:
    settings["reward_scaler"] = preprocessing.StandardRewardScaler()
elif name == "IQL":
    settings["reward_scaler"] = preprocessing.ReturnBasedRewardScaler(multiplier=1000)
learner = getattr(algos, f"{name}Config")(**settings).create()


def mean_return():
    running, total = {lane: env.reset(seed=lane)[0] for lane, env in enumerate(envs)}, 0
    while running:
        for lane, action in zip(list(running), learner.predict(np.float32(list(running.values()))), strict=True):
            running[lane], reward, terminated, truncated, _ = envs[lane].step(action)
            total += reward
            if terminated or truncated:
                del running[lane]
    return total / len(envs)


curve, quiet = [], {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
for epoch, _ in learner.fitter(dataset, n_steps=int(updates), n_steps_per_epoch=int(updates) // 30, **quiet):
    if epoch > 3 and epoch % 3:
        continue
    paused = time.perf_counter()
    curve.append((paused - started, float(mean_return())))
    started += time.perf_counter() - paused
print(json.dumps(curve), file=answers)
