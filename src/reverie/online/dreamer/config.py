"""The sizes and loss weights of DreamerV3's world model. The defaults are the published 200m model."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from reverie.core.options import Count, Weight
from reverie.errors import ReverieError
from reverie.online.config import Bins, LearnerConfig, OnlineConfig, require_odd


@dataclass(frozen=True, kw_only=True)
class DreamerConfig:
    """DreamerV3's world model"""

    recurrent_size: Count = 8192
    """Units in the recurrent state h."""
    blocks: Count = 8
    """Blocks in the block-diagonal recurrent weights."""
    latents: Count = 32
    """Categorical variables in the latent z."""
    classes: Annotated[int, msgspec.Meta(ge=2, le=256)] = 64
    """Classes of each latent variable."""
    width: Count = 1024
    """Units in every hidden layer of the world model."""
    depth: Count = 3
    """Hidden layers in the vector encoder, and in the vector decoder."""
    conv_channels: Count = 64
    """The base d of the convolutions, which have 2d, 3d, 4d and 4d channels."""
    reward_bins: Bins = 255
    """Bins of the reward head."""
    vector_weight: Weight = 1.0
    """The weight of reconstructing vector observations."""
    magnify: bool = False
    """Scale up the real entries whose bounds lie within ±1, so that they reach it."""
    pixel_loss: Literal["squared", "cross-entropy"] = "squared"
    """The published squared error, or cross-entropy, whose gradient survives when the output's sigmoid saturates."""
    start_at_mean_colour: bool = False
    """Start the image decoder at the first frames' mean colour, and not at grey."""
    dynamics_weight: Weight = 1.0
    """How hard the prior is pulled towards the posterior."""
    representation_weight: Weight = 0.1
    """How hard the posterior is pulled towards the prior."""
    free_nats: Weight = 1.0
    """A divergence below this gives no gradient."""

    def __post_init__(self) -> None:
        require_odd("reward_bins", self.reward_bins)
        if self.recurrent_size % self.blocks:
            raise ReverieError(
                f"recurrent_size ({self.recurrent_size}) is not a multiple of blocks ({self.blocks}). Change either."
            )


@dataclass(frozen=True, kw_only=True)
class DreamerTrainConfig(OnlineConfig):
    model: DreamerConfig
    learner: LearnerConfig
