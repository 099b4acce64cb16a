"""A verdict on any policy, from logs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from jaxtyping import Array, PRNGKeyArray

from reverie.api import logs
from reverie.api.offline import fitted_to, imported, prepared, require_given, rules_for
from reverie.core.codecs import ActionCodec, Codecs
from reverie.core.images import image_shape
from reverie.core.layouts import Observations
from reverie.core.options import checked_options, option_names, suggestion
from reverie.core.spaces import batched, leaves, map_leaves
from reverie.data.config import DATA_OPTIONS, DataConfig
from reverie.data.dataset import Dataset
from reverie.data.files import DataLike
from reverie.errors import ReverieError
from reverie.offline import presets
from reverie.offline.baseline import Baseline
from reverie.offline.config import JUDGING_OPTIONS, OfflineConfig
from reverie.offline.examples import Encoded
from reverie.offline.fitting import Fitter
from reverie.offline.judging import Judges
from reverie.policies.policy import Policy, PolicyState
from reverie.runs.verdicts import Verdict

RULES = ("reward_fn", "termination_fn")
OPTIONS = {*DATA_OPTIONS, *JUDGING_OPTIONS, *RULES, "observation_space", "action_space"}
REACH = 100.0
"""How far beyond the logged bounds, at ±1, a policy's actions are followed."""
OTHER_MODELS = 0x7A5B3C1D
"""Changes the seed, with which the judges would be the very models that a run had trained in."""


class Scripted(eqx.Module):
    """A function of one observation, as a `Controller`."""

    function: Callable[[Any], Any] = eqx.field(static=True)
    codecs: Codecs = eqx.field(static=True)

    def initial_state(self, batch: int) -> PolicyState:
        return PolicyState((), jnp.zeros((self.codecs.actions.layout.width, batch)))

    def act(self, state: PolicyState, observations: Observations, is_first: Array, key: PRNGKeyArray) -> PolicyState:
        return state._replace(action=jax.pure_callback(self.actions, state.action, observations))

    def actions(self, observations: Observations) -> np.ndarray:
        chosen = list(map(self.function, self.codecs.observations.decode(jax.tree.map(np.asarray, observations))))
        return np.asarray(
            self.codecs.actions.to_vectors(batched(self.codecs.action_space, chosen), REACH).T, np.float32
        )


class Translated(eqx.Module):
    """A controller whose actions are encoded anew, by the bounds of the logs."""

    controller: Any
    own: ActionCodec = eqx.field(static=True)
    logged: ActionCodec = eqx.field(static=True)
    greedy: bool = eqx.field(static=True)

    def initial_state(self, batch: int) -> PolicyState:
        return PolicyState(self.controller.initial_state(batch), jnp.zeros((self.logged.layout.width, batch)))

    def act(self, state: PolicyState, observations: Observations, is_first: Array, key: PRNGKeyArray) -> PolicyState:
        inner = self.controller.act(state.latent, observations, is_first, key, self.greedy)
        return PolicyState(inner, self.logged.to_vectors(self.own.from_vectors(inner.action.T), REACH).T)


def logs_for(policy: Policy, data: DataLike, reading: DataConfig) -> Dataset:
    """In the policy's spaces, but with their own bounds for actions: the policy's could clip what was logged."""
    if isinstance(space := policy.action_space, Box):
        dataset = logs.load(data, replace(reading, action_kind="continuous"), policy.observation_space)
        if not isinstance(dataset.action_space, Box) or dataset.action_space.low.size != space.low.size:
            raise ReverieError(
                f"The logs have actions {dataset.action_space}, and the policy {space}. Check --columns."
            )
        return dataset
    space = map_leaves(space, lambda leaf: leaf.space if leaf.classes else Box(-np.inf, np.inf, leaf.space.shape))
    dataset = logs.load(data, reading, policy.observation_space, space)
    if dataset.action_labels and policy.action_labels not in ((), dataset.action_labels):
        return logs.load(
            data, replace(reading, action_labels=list(policy.action_labels)), policy.observation_space, space
        )
    return dataset


def judge(
    policy: Policy | Callable[[Any], Any], data: DataLike, seed: int, greedy: bool, options: Mapping[str, Any]
) -> Verdict:
    """Fit new judges to `data`, and play `policy` in them."""
    for name in options.keys() - OPTIONS:
        raise ReverieError(f"evaluate has no option {name}. {suggestion(name, OPTIONS, 'Leave it out.')}")
    settings = {name: options[name] for name in options.keys() & option_names(OfflineConfig)}
    given = checked_options(OfflineConfig, settings | {"seed": seed})
    reading = logs.data_config({name: given[name] for name in given.keys() & DATA_OPTIONS})
    functions = imported(**{name: options.get(name) for name in RULES})
    if isinstance(policy, Policy):
        require_given(set(policy.trained_for.get("functions", ())) & set(RULES), functions)
        given, dataset = {"horizon": policy.trained_for.get("horizon")} | given, logs_for(policy, data, reading)
    else:
        dataset = logs.load(data, reading, options.get("observation_space"), options.get("action_space"))
    if any(map(image_shape, leaves(dataset.observation_space, "observation"))):
        raise ReverieError("The models that judge a policy take vectors, and these logs have images. Give --env.")
    rules = rules_for(dataset.observation_space, dataset.action_space, functions)
    dataset = prepared(dataset, rules, presets.resolve(given))
    config, findings = fitted_to(dataset, rules, given)

    controller: Any
    if isinstance(policy, Policy):
        controller = Translated(policy.controller, policy.codecs.actions, rules.actions, greedy)
    else:
        controller = Scripted(policy, rules.codecs)
        # If the function fails, let it do so now, and with its own traceback.
        controller.actions(rules.observations.encode_batch(dataset.transitions(np.s_[:1]).observations))
    encoded = Encoded(dataset, config.ensemble.history or 1)
    fitter = Fitter(encoded, config.ensemble, seed ^ OTHER_MODELS, judges_only=True)
    while fitter.updates < fitter.total:
        fitter.advance()
    (panel,), clone = fitter.panels([fitter.kept(np.s_[:])], config.ppo)
    judges = Judges(panel, clone, rules, config.simulation, Baseline(**findings["baseline"]))
    return judges.verdict(controller, jax.random.key(seed))
