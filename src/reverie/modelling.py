"""What a world model from outside Reverie implements, and the parts that it can be built from."""

from reverie.core.distributions import Categorical, Normal, TwoHot, symlog
from reverie.core.layers import MLP, Head, Linear
from reverie.online.replay import Sequences
from reverie.online.vectors import vector_inputs
from reverie.online.world_model import Fit, Outcome, Task, WorldModel

__all__ = [
    "MLP",
    "Categorical",
    "Fit",
    "Head",
    "Linear",
    "Normal",
    "Outcome",
    "Sequences",
    "Task",
    "TwoHot",
    "WorldModel",
    "symlog",
    "vector_inputs",
]
