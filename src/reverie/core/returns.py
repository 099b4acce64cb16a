"""λ-returns and their running scale."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from reverie.core.loops import scan
from reverie.core.sharding import is_spread, shared_out


def lambda_returns(
    rewards: Float[Array, "time batch"],
    discounts: Float[Array, "time batch"],
    values: Float[Array, "time batch"],
    lambdas: Float[Array, "time batch"] | float,
    final: Float[Array, " batch"] | None = None,
) -> Float[Array, "time batch"]:
    """R_t = r + d ((1 - λ) v + λ R_{t+1}), where row t of each argument describes the arrival at state t + 1.

    The recursion starts from `final`, by default the last value.
    """

    def back(later: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        reward, discount, value, mix = row
        result = reward + discount * ((1 - mix) * value + mix * later)
        return result, result

    rows = (rewards, discounts, values, jnp.broadcast_to(lambdas, values.shape))
    return scan(back, values[-1] if final is None else final, rows, reverse=True)[1]


def largest(values: Array, count: int) -> Float[Array, " count"]:
    """In falling order. If the compiler sees that only part of the result is used, it sorts everything instead."""
    if is_spread():  # there the barrier aborts the compiler
        return jax.lax.top_k(shared_out(values, None).ravel(), count)[0]
    return jax.lax.optimization_barrier(jax.lax.top_k(values.ravel(), count))[0]


def upper_percentile(values: Array, share: float) -> Float[Array, ""]:
    """The value that `share` of `values` lie above, interpolated linearly."""
    rank, fraction = divmod(share * (values.size - 1), 1)
    top = largest(values, min(values.size, int(rank) + 2))
    return (1 - fraction) * top[int(rank)] + fraction * top[-1]


class ReturnRange(eqx.Module):
    """Moving averages of the 5th and 95th percentile of returns, with no bias correction."""

    low: Float[Array, ""]
    high: Float[Array, ""]

    def updated(self, returns: Array, rate: float = 0.01) -> ReturnRange:
        return self.towards(-upper_percentile(-returns, 0.05), upper_percentile(returns, 0.05), rate)

    def towards(self, low: Array, high: Array, rate: float = 0.01) -> ReturnRange:
        return ReturnRange(self.low + rate * (low - self.low), self.high + rate * (high - self.high))

    @property
    def scale(self) -> Float[Array, ""]:
        """max(1, S): large returns are scaled down, and small ones are not scaled up."""
        return jnp.maximum(1, self.high - self.low)
