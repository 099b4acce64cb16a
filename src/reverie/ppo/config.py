"""The settings of PPO. The defaults suit a laptop CPU."""

from dataclasses import dataclass

from reverie.core.options import Count, Fraction, Positive, Weight
from reverie.errors import ReverieError


@dataclass(frozen=True, kw_only=True)
class PPOConfig:
    """PPO"""

    envs: Count = 128
    """Episodes that are played together."""
    rollout_length: Count = 32
    """Steps in each of them per update. Episodes carry on across updates."""
    epochs: Count = 4
    """Passes over each rollout."""
    minibatches: Count = 4
    """Gradient steps per pass. They divide the environments, never time."""
    learning_rate: Positive = 2e-3
    """Adam's rate."""
    anneal: bool = True
    """Lower the rate linearly, to zero at the end of the budget."""
    target_kl: Weight = 0.0
    """Lower the rate for as long as an update moves the policy further than this. 0 turns that off."""
    discount: Fraction = 0.99
    """γ."""
    gae_lambda: Fraction = 0.95
    """λ of the advantages."""
    clip: Positive = 0.2
    """ε: how far an update is rewarded for moving a probability ratio, or a value."""
    entropy_weight: Weight = 0.0
    """The weight of the policy's entropy."""
    value_weight: Weight = 0.5
    """The weight of the value loss."""
    advantage_floor: Positive = 0.1
    """Advantages are divided by their spread, or by this if greater. Once a task is solved they are only noise."""
    max_gradient_norm: Positive = 0.5
    """The norm that the whole gradient is clipped to."""
    recurrent_size: Count = 64
    """Units of the GRU."""
    width: Count = 64
    """Units of the layer before the GRU, and of each head."""

    def __post_init__(self) -> None:
        if self.envs % self.minibatches:
            raise ReverieError(
                f"envs ({self.envs}) must be a multiple of minibatches ({self.minibatches}). Change one."
            )

    @property
    def update_steps(self) -> int:
        return self.envs * self.rollout_length

    def whole_updates(self, steps: int) -> int:
        """`steps`, rounded up to a number that updates can take."""
        return -(-steps // self.update_steps) * self.update_steps
