"""The settings of an offline run. The defaults suit a laptop CPU; `presets` changes them."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from reverie.core.options import Count, Fraction, Natural, Positive, Seed, Weight
from reverie.data.config import DataConfig
from reverie.ppo.config import PPOConfig

PaperTask = Literal["acrobot", "cartpole", "hopper", "mountaincar", "pendulum"]


@dataclass(frozen=True, kw_only=True)
class OfflineRunConfig:
    """Run"""

    preset: PaperTask | None = None
    """The paper's settings for one of its tasks. Without one, the settings suit the data and a laptop CPU."""
    steps: Count = 1_000_000
    """The budget, in decisions inside the models. It is rounded up to whole updates."""
    seed: Seed = 0
    """Seeds the subsample, the models, the policy and all sampling."""
    transitions: Count | None = None
    """Use only this many of the logged steps, drawn uniformly."""
    eval_every: Count | None = None
    """With an eval_env: steps between evaluations. By default a tenth of the budget."""
    eval_episodes: Natural = 10
    """With an eval_env: episodes per evaluation."""
    log_every: Count | None = None
    """Steps between rows of metrics. By default a hundredth of the budget."""
    checkpoint_seconds: Weight = 600.0
    """Seconds between checkpoints."""


@dataclass(frozen=True, kw_only=True)
class CurriculumConfig:
    """Curriculum"""

    method: Literal["plr-pvl", "plr", "dr", "dr-step", "single"] = "plr-pvl"
    """How an episode's model is chosen: by positive or L1 value loss, uniformly, anew at each step, or never."""
    temperature: Positive = 1.0
    """β: a model of rank k is drawn in proportion to k^(-1/β)."""
    staleness: Fraction = 0.3
    """ρ: the share of draws that go by how long a model has waited."""
    score_rate: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.3
    """How far a model's score moves towards that of the latest rollout."""


@dataclass(frozen=True, kw_only=True)
class EnsembleConfig:
    """World models"""

    models: Count = 8
    """Models to train the policy in."""
    judges: Annotated[int, msgspec.Meta(ge=2)] = 4
    """More models, which the policy never trains in. They choose the policy to deliver, and give the verdict."""
    history: Annotated[int, msgspec.Meta(ge=1, le=256)] | None = None
    """The latest observations that a model sees, with the actions between them. By default held-out error chooses."""
    model_width: Count = 64
    """Units in each hidden layer."""
    model_depth: Count = 3
    """Hidden layers."""
    model_updates: Count = 3000
    """Gradient steps, whatever the size of the data."""
    model_batch_size: Count = 256
    """Transitions per step and model."""
    model_learning_rate: Positive = 1e-2
    """Adam's rate, which falls to zero along a cosine."""
    model_loss: Literal["likelihood", "squared"] = "likelihood"
    """With the first, a model also learns how large its error is at each step. The second is the paper's."""
    held_out: Annotated[float, msgspec.Meta(gt=0, le=0.5)] = 0.1
    """The share of the data that measures the models' errors, up to 20,000 steps."""
    max_error_ratio: Annotated[float, msgspec.Meta(ge=1)] = 5.0
    """A model whose held-out error is more than this many times the median is dropped."""


@dataclass(frozen=True, kw_only=True)
class SimulationConfig:
    """Episodes in the models"""

    horizon: Count | None = None
    """The episode length to plan for. By default the logs' time limit, or 1,000 if they show none."""
    noise: Literal["matched", "per-output", "shared", "none"] = "matched"
    """Noise on predictions: as much of each output's error as the logs bear out, all of it, the outputs' common
    error as in the paper, or none."""
    out_of_range: Literal["end", "clip"] = "end"
    """Where an observation leaves the logged range: end the episode as badly as the logs allow, or clip it."""
    range_margin: Weight = 0.1
    """How far beyond the logged range that is, as a share of its span."""
    logged_starts: Fraction = 0.5
    """The share of episodes that start from any logged state, in place of the start of a logged episode."""


@dataclass(frozen=True, kw_only=True)
class SafetyConfig:
    """Staying with the data"""

    caution: Weight = 1.0
    """How soon an episode ends, as badly as the logs allow, where the data does not support it. 0 turns this off."""
    tether: Weight = 0.05
    """The weight of PPO's distance from the clone of the logs."""
    start_from: Literal["clone", "scratch"] = "clone"
    """PPO's first weights: those that imitate the logs, or random ones."""
    deliver: Literal["best", "last"] = "best"
    """The candidate that the judges rank first, or the last checkpoint."""
    candidates: Count = 10
    """Checkpoints that are judged, evenly spaced. The clone of the logs is judged too."""


@dataclass(frozen=True, kw_only=True)
class OfflineConfig:
    run: OfflineRunConfig
    data: DataConfig
    curriculum: CurriculumConfig
    ensemble: EnsembleConfig
    simulation: SimulationConfig
    safety: SafetyConfig
    ppo: PPOConfig


JUDGING_OPTIONS = {*EnsembleConfig.__annotations__, "horizon", "range_margin"} - {"models"}
"""Those that bear on a verdict."""


@dataclass(frozen=True, kw_only=True)
class RecordingConfig:
    """Recording"""

    preset: PaperTask | None = None
    """PPO's settings from the paper's table, for one of its tasks."""
    steps: Count = 100_000
    """Steps to record. Episodes are recorded whole, so there may be a few more."""
    train_steps: Natural = 500_000
    """Steps that PPO trains for. With 0, only the untrained policy is recorded."""
    checkpoints: Count = 10
    """Policies to record from, spread from untrained to trained."""
    seed: Seed = 0
    """Seeds the policy, the environments and all sampling."""
    time_limit: Count | None = None
    """Cut episodes after this many decisions, as well as at the environment's own limit."""


@dataclass(frozen=True, kw_only=True)
class CollectConfig:
    recording: RecordingConfig
    ppo: PPOConfig
