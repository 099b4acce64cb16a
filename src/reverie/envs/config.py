"""How an environment is presented to the agent."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from reverie.core.options import Bounds, Count, Fraction, Natural


@dataclass(frozen=True, kw_only=True)
class EnvConfig:
    """Environment"""

    action_repeat: Count | None = None
    """Frames per decision, with their rewards summed. By default 4 for atari/ and otherwise 1."""
    time_limit: Count | None = None
    """Cut episodes after this many decisions, as well as at the environment's own limit."""
    image_size: Annotated[int, msgspec.Meta(ge=16, multiple_of=16)] = 64
    """The side of the square that images are resized to."""
    action_bounds: Bounds | None = None
    """Play continuous actions between these only, each a number or a list such as 0,-1. By default the space's."""
    action_masks: bool = True
    """Obey an action_mask in the environment's info, or from its action_masks method."""
    pixels: bool = False
    """dmc/ only: observe the camera in place of the state."""
    sticky_actions: Fraction = 0.25
    """atari/ only: the chance, per frame, that the previous action is played again."""
    all_actions: bool = False
    """atari/ only: offer all 18 actions in place of the game's minimal set."""
    grayscale: bool = False
    """atari/ only: observe one channel in place of three."""
    noops: Natural = 30
    """atari/ only: start each episode with up to this many idle frames."""
    terminal_lives: bool = False
    """atari/ only: the agent takes a lost life for an ending, although the game goes on."""
    resize: Literal["bilinear", "area"] = "bilinear"
    """atari/ only: how the screen is shrunk."""

    @property
    def frames_per_step(self) -> int:
        return self.action_repeat or 1


SUITE_OPTIONS = {
    "atari": ("sticky_actions", "all_actions", "grayscale", "noops", "terminal_lives", "resize"),
    "dmc": ("pixels",),
}
"""The options that mean something to one suite alone."""
