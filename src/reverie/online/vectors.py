"""Vector observations into a network, and back out of it."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from reverie.core.distributions import Joint, PerExample, categoricals, symexp, symlog
from reverie.core.layers import MLP, Activations, Linear, Rng, split_rows
from reverie.core.layouts import Matrix, ObservationLayout, Observations, one_hots


def squashed(reals: Matrix, layout: ObservationLayout) -> Matrix:
    return symlog(reals * np.array(layout.gains, np.float32) if layout.gains else reals)


def vector_inputs(observations: Observations, layout: ObservationLayout) -> Activations:
    """Real entries through symlog, and integer ones as one-hot vectors."""
    return layout.vectors(observations | ({"reals": squashed(observations["reals"], layout)} if layout.reals else {})).T


class VectorDecoder(eqx.Module):
    trunk: MLP
    reals: tuple[Linear, ...]
    classes: tuple[Linear, ...]
    layout: ObservationLayout = eqx.field(static=True)

    def __init__(self, layout: ObservationLayout, features: int, width: int, depth: int, rng: Rng) -> None:
        self.layout = layout
        self.trunk = MLP(features, width, depth, rng)
        self.reals = tuple(Linear(width, size, rng) for _, size in layout.reals)
        self.classes = tuple(Linear(width, sum(counts), rng) for _, counts in layout.classes)

    def __call__(self, features: Activations) -> dict[str, Activations]:
        """Each real entry in symlog space, and each integer entry as logits."""
        x = self.trunk(features)
        outputs = zip((*self.layout.reals, *self.layout.classes), (*self.reals, *self.classes), strict=True)
        return {name: layer(x).astype(jnp.float32) for (name, _), layer in outputs}

    def predict(self, features: Activations) -> Observations:
        encoded = self.layout.from_vectors(jnp.concatenate(list(self(features).values())).T)
        gains = np.array(self.layout.gains or 1, np.float32)
        return encoded | ({"reals": symexp(encoded["reals"]) / gains} if self.reals else {})

    def losses(self, features: Activations, observations: Observations) -> dict[str, PerExample]:
        layout, outputs, losses = self.layout, self(features), {}
        if layout.reals:
            targets = split_rows(squashed(observations["reals"], layout).T, [size for _, size in layout.reals])
            for (name, _), target in zip(layout.reals, targets, strict=True):
                losses[name] = jnp.sum((outputs[name] - target) ** 2, 0)
        if layout.classes:
            widths = [sum(counts) for _, counts in layout.classes]
            targets = split_rows(one_hots(observations["classes"], layout.counts).T, widths)
            for (name, counts), target in zip(layout.classes, targets, strict=True):
                losses[name] = -Joint(categoricals(outputs[name], counts)).log_prob(target)
        return losses
