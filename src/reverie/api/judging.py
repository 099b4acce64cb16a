"""A verdict on any policy, from logs."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from reverie.api import logs
from reverie.api.offline import fitted_to, imported, prepared, rules_for
from reverie.core.codecs import Codecs
from reverie.core.images import image_shape
from reverie.core.layouts import Observations
from reverie.core.options import checked_options, option_names, suggestion
from reverie.core.spaces import batched, leaves
from reverie.data.config import DATA_OPTIONS
from reverie.data.files import DataLike
from reverie.errors import ReverieError
from reverie.offline import presets
from reverie.offline.config import JUDGING_OPTIONS, OfflineConfig
from reverie.offline.examples import Encoded
from reverie.offline.fitting import Fitter
from reverie.offline.judging import Judges
from reverie.offline.rules import NAMES
from reverie.policies.policy import Policy, PolicyState
from reverie.runs.verdicts import Baseline, Verdict

OPTIONS = {*DATA_OPTIONS, *JUDGING_OPTIONS, *NAMES, "observation_space", "action_space"}


class Scripted(eqx.Module):
    """A function of one observation, as a `Controller`. Its actions may lie beyond the bounds that the logs show."""

    function: Callable[[Any], Any] = eqx.field(static=True)
    codecs: Codecs = eqx.field(static=True)
    reach: float = eqx.field(static=True, default=100.0)

    def initial_state(self, batch: int) -> PolicyState:
        return PolicyState((), jnp.zeros((self.codecs.actions.layout.width, batch)))

    def act(
        self, state: PolicyState, observations: Observations, is_first: Array, key: PRNGKeyArray, greedy: bool = False
    ) -> PolicyState:
        return state._replace(action=jax.pure_callback(self.actions, state.action, observations))

    def actions(self, observations: Observations) -> np.ndarray:
        chosen = list(map(self.function, self.codecs.observations.decode(jax.tree.map(np.asarray, observations))))
        return np.float32(self.codecs.actions.to_vectors(batched(self.codecs.action_space, chosen), self.reach).T)  # type: ignore[return-value]


class Greedy(eqx.Module):
    controller: Any

    def initial_state(self, batch: int) -> PolicyState:
        return self.controller.initial_state(batch)

    def act(self, *arguments: Any) -> PolicyState:
        return self.controller.act(*arguments, greedy=True)


def judge(
    policy: Policy | Callable[[Any], Any], data: DataLike, seed: int, greedy: bool, options: Mapping[str, Any]
) -> Verdict:
    """Fit new judges to `data`, and play `policy` in them."""
    for name in options.keys() - OPTIONS:
        raise ReverieError(f"evaluate has no option {name}. {suggestion(name, OPTIONS, 'Leave it out.')}")
    settings = {name: options[name] for name in options.keys() & option_names(OfflineConfig)}
    given, spaces = checked_options(OfflineConfig, settings | {"seed": seed}), options
    if isinstance(policy, Policy):
        spaces = {"observation_space": policy.observation_space, "action_space": policy.action_space}
        given = ({"action_labels": policy.action_labels} if policy.action_labels else {}) | given
    reading = logs.data_config({name: given[name] for name in given.keys() & DATA_OPTIONS})
    dataset = logs.load(data, reading, spaces.get("observation_space"), spaces.get("action_space"))
    if any(map(image_shape, leaves(dataset.observation_space, "observation"))):
        raise ReverieError("The models that judge a policy take vectors, and these logs have images. Give --env.")
    functions = imported(**{name: options.get(name) for name in NAMES})
    rules = rules_for(dataset.observation_space, dataset.action_space, functions)
    dataset = prepared(dataset, rules, presets.resolve(given))
    config, findings = fitted_to(dataset, rules, given)

    controller: Any
    if isinstance(policy, Policy):
        controller = Greedy(policy.controller) if greedy else policy.controller
    else:
        controller = Scripted(policy, rules.codecs)
        controller.actions(rules.observations.encode_batch(dataset.transitions(np.s_[:1]).observations))
    fitter = Fitter(Encoded(dataset, config.ensemble.history or 1), config.ensemble, seed, judges_only=True)
    while fitter.updates < fitter.total:
        fitter.advance()
    (panel,), clone = fitter.panels([fitter.kept(np.s_[:])], config.ppo)
    baseline = Baseline(**findings["baseline"])
    return Judges(panel, clone, rules, config.simulation, baseline).verdict(controller, jax.random.key(seed))
