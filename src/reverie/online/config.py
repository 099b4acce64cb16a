"""The settings of an online run. The defaults here are DreamerV3's published ones; `presets` changes them."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from reverie.core.options import Count, Fraction, Natural, Positive, Seed, Weight
from reverie.envs.config import EnvConfig
from reverie.errors import ReverieError

Reach = Literal["head", "transition"]
Bins = Annotated[int, msgspec.Meta(ge=3)]


def require_odd(name: str, bins: int) -> None:
    if bins % 2 == 0:
        raise ReverieError(f"The option {name} must be odd, so that one bin lies at zero. Use {bins + 1}.")


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Run"""

    agent: Literal["dreamer", "storm", "custom"] = "dreamer"
    """DreamerV3 or STORM. Also your own world model: its class, or module:name."""
    preset: Literal["atari100k", "atari", "dmc-proprio", "dmc-vision"] | None = None
    """A benchmark's published settings. Without one, the settings suit the task's spaces and a laptop CPU."""
    size: Literal["1m", "12m", "25m", "50m", "100m", "200m", "400m"] | None = None
    """One of DreamerV3's published network sizes."""
    steps: Count = 30_000
    """The budget, in decisions over all environments."""
    seed: Seed = 0
    """Seeds the weights, the environments and all sampling."""
    envs: Count = 16
    """Copies of the environment that are stepped together."""
    devices: Count = 1
    """Accelerators that share each batch."""
    train_ratio: Positive = 32.0
    """Steps replayed per step stored. Updates per step are this over batch_size x sequence_length."""
    pretrain_updates: Natural | None = None
    """With data: updates on the logs alone, before the first step. By default 3,000."""
    replay_capacity: Count = 5_000_000
    """Sequences that replay holds before it drops the oldest."""
    replay_memory: Positive | None = None
    """Gigabytes of main memory that replay may take. A larger one is read from disk. By default half the machine's."""
    replay_place: Literal["auto", "host", "device"] = "auto"
    """By default replay is on the accelerator if it takes at most 30% of the memory there."""
    workers: Natural | None = None
    """Processes that step the copies, for slow environments. By default none,
    but spare cores for Atari and dmc/ pixels."""
    updates_between_episodes: bool = False
    """For one environment that cannot be paused: nothing but acting happens while an episode is under way."""
    eval_every: Count | None = None
    """Steps between evaluations. By default a tenth of the budget, and at least 5,000."""
    eval_episodes: Natural = 10
    """Episodes per evaluation. 0 turns evaluation off."""
    log_every: Count = 1000
    """Steps between rows of metrics."""
    checkpoint_seconds: Weight = 600.0
    """Seconds between checkpoints."""


@dataclass(frozen=True, kw_only=True)
class OptimismConfig:
    """Optimism"""

    optimism: Literal["reward", "dynamics", "both", "none"] = "reward"
    """reward draws the policy to unfamiliar states. dynamics, the paper's loss and the default of presets, leans the
    model's transitions towards high reward. none is the plain agent."""
    beta: Weight = 4.0
    """β, the most that unfamiliar states weigh beside the task's reward."""
    alpha: Weight = 1e-4
    """α, the weight of the advantage term."""
    eta: Weight = 3e-6
    """η, the weight of the model's entropy."""
    alpha_schedule: Literal["constant", "inverse-sqrt", "logarithmic", "linear", "custom"] = "constant"
    """How α decays with the steps taken. Also a function from steps to α, or module:function."""
    reach: Reach = "transition"
    """The weights that optimism moves: the prior's head alone, or the sequence model too."""

    @property
    def on_dynamics(self) -> bool:
        return self.optimism in ("dynamics", "both")

    @property
    def on_reward(self) -> bool:
        return self.optimism in ("reward", "both")


@dataclass(frozen=True, kw_only=True)
class LearningConfig:
    """Learning"""

    batch_size: Count = 16
    """Sequences per update."""
    sequence_length: Annotated[int, msgspec.Meta(ge=2)] = 64
    """Trained steps per sequence."""
    imagination_horizon: Count = 15
    """Actions per imagined rollout."""
    discount: Fraction = 1 - 1 / 333
    """γ."""
    return_lambda: Fraction = 0.95
    """λ of the returns."""
    actor_entropy: Weight = 3e-4
    """The weight of the policy's entropy."""
    slow_critic_rate: Fraction = 0.02
    """How far the slow critic moves towards the critic per update."""
    actor_critic_width: Count = 1024
    """Units in each hidden layer of the actor and the critic."""
    actor_critic_depth: Count = 3
    """Hidden layers in the actor, and in the critic."""
    value_bins: Bins = 255
    """Bins of the critic."""
    learning_rate: Positive = 4e-5
    """The optimiser's rate."""
    learning_rate_decay: Fraction = 0.0
    """The share of the rate that is taken away, linearly, by the end of the budget."""
    precision: Literal["float32", "bfloat16"] | None = None
    """What layers compute in. By default float32 on a CPU and otherwise bfloat16. Weights are always float32."""

    @property
    def batch_steps(self) -> int:
        """The steps replayed per update."""
        return self.batch_size * self.sequence_length


@dataclass(frozen=True, kw_only=True)
class LearnerConfig(LearningConfig):
    """DreamerV3's learning"""

    imagination_starts: Annotated[int, msgspec.Meta(ge=2)] | None = None
    """Imagine, and take the replay value loss, from only this many final steps of a sequence. Presets use all."""
    replay_value_weight: Weight = 0.3
    """The weight of the critic's loss on replayed steps."""
    warmup_updates: Natural = 1000
    """Updates over which the rate rises from zero."""
    gradient_clip: Positive = 0.3
    """The largest ratio of a tensor's gradient norm to its own norm."""

    def __post_init__(self) -> None:
        require_odd("value_bins", self.value_bins)


@dataclass(frozen=True, kw_only=True)
class OnlineConfig:
    """Each agent adds the section of its world model, and narrows that of its learner."""

    run: RunConfig
    optimism: OptimismConfig
    env: EnvConfig
    learner: LearningConfig

    def __post_init__(self) -> None:
        if self.run.replay_capacity < (least := self.learner.batch_steps):
            raise ReverieError(f"replay_capacity is too small for training to begin. Use at least {least}.")
        self.require_shareable("batch_size", self.learner.batch_size)
        if self.run.updates_between_episodes and self.run.envs > 1:
            raise ReverieError("updates_between_episodes is for a single environment. Set envs to 1.")

    def require_shareable(self, name: str, size: int) -> None:
        if size % self.run.devices:
            raise ReverieError(f"{name} ({size}) is not a multiple of devices ({self.run.devices}). Change either.")


@dataclass(frozen=True, kw_only=True)
class CustomTrainConfig(OnlineConfig):
    """A user's own world model, which has no options here, under DreamerV3's learner."""

    learner: LearnerConfig
