"""The optimistic dynamics loss of Optimistic World Models (Mete et al., 2026), and the weights of optimism."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jax.lax import stop_gradient
from jaxtyping import Array

from reverie.core.options import Weight, checked
from reverie.errors import ReverieError
from reverie.online.config import OptimismConfig

Schedule = Callable[[int], float]
"""α as a function of the number of environment steps so far."""


class Lean(NamedTuple):
    """The weights of optimism at one update: of the paper's two terms, and of the bonus."""

    alpha: Any = 0.0
    eta: Any = 0.0
    beta: Any = 0.0


def optimistic_terms(advantages: Array, log_probs: Array, entropies: Array, lean: Lean) -> dict[str, Array]:
    """The two terms of L = -α A ln p(s' | s, a) - η H[p(· | s, a)] (Eq. 9-10), for each imagined step.

    It is the actor's loss with the model in place of the policy, and is weighted and averaged as that loss is.
    """
    return {
        "optimism/advantage_term": -lean.alpha * stop_gradient(advantages) * log_probs,
        "optimism/entropy_term": -lean.eta * entropies,
    }


def beta_at(config: OptimismConfig, progress: float) -> float:
    """β falls to zero between 60% and 90% of the budget, so that the final policy serves the task alone."""
    return config.beta * min(1.0, max(0.0, (0.9 - progress) / 0.3))


def alpha_schedule(config: OptimismConfig, budget: int, custom: Schedule | None = None) -> Schedule:
    if config.alpha_schedule == "custom":
        if custom is None:
            raise ReverieError(
                "A custom schedule for α is code, which a run does not store. Give alpha_schedule as a function, "
                "or as module:function."
            )
        return lambda steps: checked(f"alpha_schedule({steps})", custom(steps), Weight)
    decays: dict[str, Schedule] = {
        "constant": lambda _: 1.0,
        "inverse-sqrt": lambda steps: 1 / math.sqrt(max(1, steps)),
        "logarithmic": lambda steps: 1 / math.log(math.e + steps),
        "linear": lambda steps: max(0.0, 1 - steps / budget),
    }
    return lambda steps: config.alpha * decays[config.alpha_schedule](steps)
