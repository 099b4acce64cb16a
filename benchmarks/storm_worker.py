"""Times training steps of the authors' STORM for `storm.py`. Runs in the peer's own interpreter.

Each line on standard input is a number of steps to run, and is answered with the seconds that they took.
"""

import sys
import time
from functools import wraps

import numpy as np
import torch

checkout, precision, device, actions = sys.argv[1:]
answers, sys.stdout = sys.stdout, sys.stderr
sys.path.insert(0, checkout)


def redirected(function, keyword):
    """`function`, with the device that the authors' code names replaced by the one in use."""

    @wraps(function)
    def call(*args, **kwargs):
        return function(*args, **kwargs | ({keyword: device} if kwargs.get(keyword) == "cuda" else {}))

    return call


torch.zeros, torch.empty = (redirected(function, "device") for function in (torch.zeros, torch.empty))
torch.autocast = redirected(torch.autocast, "device_type")
torch.Tensor.cuda = lambda tensor: tensor.to(device)
if (device, precision) == ("cpu", "bfloat16"):  # a softmax stays in bfloat16 there, and so fails the check of its sum
    torch.distributions.Distribution.set_default_validate_args(False)
torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True

from agents import ActorCriticAgent  # noqa: E402
from replay_buffer import ReplayBuffer  # noqa: E402
from sub_models.world_models import WorldModel  # noqa: E402

model = WorldModel(3, int(actions), 64, 512, 2, 8).to(device)
agent = ActorCriticAgent(32 * 32 + 512, 2, 512, int(actions), 0.985, 0.95, 3e-4).to(device)
for network in (model, agent):
    network.use_amp, network.tensor_dtype = precision == "bfloat16", getattr(torch, precision)

rng, replay = np.random.default_rng(0), ReplayBuffer((64, 64, 3), 1, 2000, 1024, store_on_gpu=True)
for _ in range(1100):
    replay.append(rng.integers(0, 256, (1, 64, 64, 3), np.uint8), rng.integers(int(actions), size=1), *np.zeros((2, 1)))


def training_step():
    """Act on 16 frames, update the world model, imagine, and update the actor-critic."""
    model.eval(), agent.eval()
    with torch.no_grad():
        frames, played, _, _ = replay.sample(1, 0, 16)
        agent.sample_as_env_action(torch.cat(model.calc_last_dist_feat(model.encode_obs(frames), played), -1))
    model.update(*replay.sample(16, 0, 64))
    model.eval()
    with torch.no_grad():
        latent, played, reward, ending = model.imagine_data(
            agent, *replay.sample(1024, 0, 8)[:2], 1024, 16, False, None
        )
    agent.update(latent, played, None, None, reward, ending)


print(f"PyTorch {torch.__version__}", file=answers, flush=True)
for line in sys.stdin:
    start = time.perf_counter()
    for _ in range(int(line)):
        training_step()
    if device == "cuda":
        torch.cuda.synchronize()
    print(time.perf_counter() - start, file=answers, flush=True)
