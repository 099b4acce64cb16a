"""Times PureJaxRL's recurrent PPO for `ppo.py`. Its interpreter needs Reverie, Flax and Distrax.

It steps the same simulator as Reverie does, behind the gymnax interface that it expects.
"""

import sys
import time
from types import SimpleNamespace
from unittest.mock import Mock

import gymnax
import jax
import numpy as np
from gymnax.environments import spaces
from ppo import DECISIONS, TASK, simulator_of

checkout, run, envs, length = sys.argv[1:]
answers, sys.stdout = sys.stdout, sys.stderr
sys.path.insert(0, f"{checkout}/purejaxrl")
for unused in ("navix", "brax", "brax.envs.wrappers.training"):
    sys.modules[unused] = Mock()

from ppo_rnn import make_train  # noqa: E402

if run == "-":
    task, params = gymnax.make(TASK)
    reset = task.reset

    def step(key, state, action, params):
        observation, state, reward, terminated, truncated, _ = task.step(key, state, action, params)
        return observation, state, reward, terminated | truncated, {}
else:
    models, params = simulator_of(run), None

    def reset(key, _):
        state, observation = models.reset(1, key)
        return observation[:, 0], state

    def step(key, state, action, _):
        state, outcome, observation = models.step(state, jax.nn.one_hot(action, 2)[:, None], key)
        return observation[:, 0], state, outcome.reward[0], outcome.is_last[0], {}


observations, actions = spaces.Box(-np.inf, np.inf, (4,)), spaces.Discrete(2)
env = SimpleNamespace(reset=reset, step=step, observation_space=lambda _: observations, action_space=lambda _: actions)
gymnax.make = lambda _: (env, params)
config = {"NUM_ENVS": int(envs), "NUM_STEPS": int(length), "TOTAL_TIMESTEPS": DECISIONS, "ENV_NAME": TASK}
config |= {"UPDATE_EPOCHS": 4, "NUM_MINIBATCHES": 4, "LR": 2e-3, "ANNEAL_LR": True, "MAX_GRAD_NORM": 0.5}
config |= {"GAMMA": 0.99, "GAE_LAMBDA": 0.95, "CLIP_EPS": 0.2, "ENT_COEF": 0.01, "VF_COEF": 0.5}
train = jax.jit(make_train(config))
print(f"JAX {jax.__version__}", file=answers, flush=True)
for line in sys.stdin:
    start = time.perf_counter()
    for count in range(int(line)):
        jax.block_until_ready(train(jax.random.PRNGKey(count)))
    print(time.perf_counter() - start, file=answers, flush=True)
