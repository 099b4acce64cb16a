"""STORM's settings. The defaults are the published ones for Atari."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from reverie.core.options import Count, Fraction, Positive, Weight
from reverie.errors import ReverieError
from reverie.online.config import Bins, LearningConfig, OnlineConfig


@dataclass(frozen=True, kw_only=True)
class StormConfig:
    """STORM's world model"""

    latents: Count = 32
    """Categorical variables in the latent z."""
    classes: Annotated[int, msgspec.Meta(ge=2, le=256)] = 32
    """Classes of each latent variable."""
    width: Count = 512
    """Units of the transformer and of the heads."""
    depth: Count = 2
    """Hidden layers in each head, and in the vector encoder and decoder."""
    layers: Count = 2
    """Transformer blocks."""
    heads: Count = 8
    """Attention heads."""
    dropout: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.1
    """The transformer's dropout, in the world model's update alone."""
    conv_channels: Count = 32
    """The channels of the first convolution. Each of the next three doubles them."""
    start_as_hash: bool = False
    """Start the latent as a slowly changing random hash of the image, so that small, rare objects are not lost."""
    reward_bins: Bins = 255
    """Bins of the reward head."""
    vector_weight: Weight = 1.0
    """The weight of reconstructing vector observations."""
    dynamics_weight: Weight = 0.5
    """How hard the prior is pulled towards the posterior."""
    representation_weight: Weight = 0.1
    """How hard the posterior is pulled towards the prior."""
    free_nats: Weight = 1.0
    """A batch whose mean divergence is below this gives no gradient."""
    history: Count = 16
    """Past steps that the transformer reads when acting."""
    act_on: Literal["prior", "posterior"] = "prior"
    """The policy's latent: predicted from the past as published, or inferred from the newest observation."""
    separate_episodes: bool = False
    """Stop attention, the losses and imagined credit at the ends of episodes. The published agent does not."""

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ReverieError(f"width ({self.width}) is not a multiple of heads ({self.heads}). Change either.")


@dataclass(frozen=True, kw_only=True)
class StormLearnerConfig(LearningConfig):
    """STORM's learning"""

    imagination_batch: Count = 1024
    """Imagined rollouts per update."""
    imagination_context: Count = 8
    """Replayed steps that each of them starts with."""
    actor_critic_learning_rate: Positive = 3e-5
    """The rate of the actor and the critic. learning_rate is the world model's."""
    textbook_return: bool = False
    """Mix the next state's value into the λ-return. The published agent mixes in the present state's."""
    soft_endings: bool = False
    """Discount imagined returns by the chance of an ending. The published agent ends them where it exceeds a half."""
    imagination_horizon: Count = 16
    discount: Fraction = 0.985
    actor_critic_width: Count = 512
    actor_critic_depth: Count = 2
    learning_rate: Positive = 1e-4


@dataclass(frozen=True, kw_only=True)
class StormTrainConfig(OnlineConfig):
    model: StormConfig
    learner: StormLearnerConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        learner = self.learner
        self.require_shareable("imagination_batch", learner.imagination_batch)
        if max(self.model.history, learner.imagination_context + learner.imagination_horizon) > learner.sequence_length:
            raise ReverieError(
                f"The transformer learns {learner.sequence_length} positions (sequence_length). Neither history nor "
                "imagination_context + imagination_horizon can exceed that."
            )
