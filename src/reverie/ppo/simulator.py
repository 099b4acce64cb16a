"""All that PPO knows about what it trains in."""

from typing import Any, NamedTuple, Protocol

from jaxtyping import Array, Bool, Float, PRNGKeyArray


class Outcome(NamedTuple):
    """What follows from a batch of actions."""

    observation: Float[Array, "*time features batch"]
    """The true next observation, also where the episode has ended."""
    reward: Float[Array, "*time batch"]
    terminated: Bool[Array, "*time batch"]
    truncated: Bool[Array, "*time batch"]
    info: Any = None
    """Arrays that PPO passes on unread."""

    @property
    def is_last(self) -> Bool[Array, "*time batch"]:
        return self.terminated | self.truncated


class Simulator[State](Protocol):
    """A pytree that steps many episodes at once. Observations and actions are the codecs' vectors, batch last."""

    def reset(self, batch: int, key: PRNGKeyArray) -> tuple[State, Float[Array, "features batch"]]:
        """A state and its observations."""

    def step(
        self, state: State, action: Float[Array, "features batch"], key: PRNGKeyArray
    ) -> tuple[State, Outcome, Float[Array, "features batch"]]:
        """Also returns the observations to act on next: a new episode's first, where one has ended."""
