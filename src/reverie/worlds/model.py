"""A trained world model in the environment's own units: what users load."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import numpy as np

from reverie.core.codecs import Codecs
from reverie.core.layouts import Observations
from reverie.core.options import Count, Seed, checked
from reverie.core.spaces import batched
from reverie.core.trees import Packed
from reverie.data.dataset import Dataset, take
from reverie.errors import ReverieError
from reverie.storage import Location
from reverie.worlds.comparison import Comparison, windows_of
from reverie.worlds.predictor import Forecast, Predictor, after_context, rolled_out


class Prediction(NamedTuple):
    """What follows each action."""

    observations: list[Any]
    rewards: np.ndarray
    endings: np.ndarray
    """The chance that the step terminates the episode. Predictions go on regardless."""


class Provenance(NamedTuple):
    """What a model's run says about it."""

    optimism: str
    horizon: int
    context: int
    """How many steps before an observation the model should be shown."""
    starts: Callable[[], Observations]
    data: Callable[[], Dataset]
    leaning: str = ""
    """Why it may predict too much reward."""


class LearnedWorld:
    def __init__(self, predictor: Predictor, codecs: Codecs, provenance: Provenance) -> None:
        self.codecs, self.observation_space, self.action_space = codecs, codecs.observation_space, codecs.action_space
        self.optimism = provenance.optimism
        """If this is "dynamics" or "both", the model leans towards high reward, and is no unbiased simulator."""
        self.predictor, self._provenance = jax.device_put(Packed.of(predictor)), provenance

    def __repr__(self) -> str:
        leaning = self._provenance.leaning
        return f"LearnedWorld({self.codecs.observations.layout}{leaning and ', '}{leaning})"

    @cached_property
    def starts(self) -> Observations:
        return self._provenance.starts()

    def predict(
        self, context: Sequence[Any], actions: Sequence[Any], *, context_actions: Sequence[Any] = (), seed: int = 0
    ) -> Prediction:
        """Sample what `actions` bring after the observations in `context`, which `context_actions` lie between."""
        if not len(actions) or len(context_actions) != len(context) - 1:
            raise ReverieError(
                f"There are {len(context)} observations, {len(context_actions)} context_actions and {len(actions)} "
                "actions. Give a list of observations, the actions between them, and at least one more action."
            )
        seen, key = (
            take(self.codecs.observations.encode(context), np.s_[:, None]),
            jax.random.key(checked("seed", seed, Seed)),
        )
        played = self.encoded([*context_actions, *actions])
        state = after_context(self.predictor, seen, played[: len(context_actions)], key)
        return self.decoded(rolled_out(self.predictor, state, played[len(context_actions) :], key, 0)[1])

    def as_env(self, horizon: int | None = None) -> gym.Env:
        """Its episodes start as real ones did, and are truncated at `horizon`, by default the run's."""
        return ModelEnv(self, checked("horizon", horizon, Count | None) or self._provenance.horizon)

    def compare(
        self, data: Dataset | None = None, *, horizon: int = 30, rollouts: int = 32, seed: int = 0
    ) -> Comparison:
        """Predict real rollouts from their actions. By default they are the run's replay, or held-out logs."""
        data, seed = self._provenance.data() if data is None else data, checked("seed", seed, Seed)
        if not isinstance(data, Dataset):
            raise ReverieError(f"data cannot be a {type(data).__name__}. Give what reverie.load_dataset returns.")
        lengths = checked("horizon", horizon, Count), checked("rollouts", rollouts, Count)
        steps, context = windows_of(data, self._provenance.context, *lengths, np.random.default_rng(seed))
        theirs = Codecs.of(
            data.observation_space, self.action_space, (self.codecs.observations.layout.image or [64])[0]
        )
        layout = self.codecs.observations.layout
        if (theirs.observations.layout.vector_width, theirs.observations.layout.image) != (
            layout.vector_width,
            layout.image,
        ):
            raise ReverieError(
                f"The data observes {theirs.observations.layout}, and the model {layout}. Give logs of its task."
            )

        def by_time(flat: Any) -> Any:
            return jax.tree.map(lambda x: x.reshape(-1, steps.shape[1], *x.shape[1:]), flat)

        seen = np.append(data.origins[steps[0]], data.successors[steps])
        real = by_time(theirs.observations.encode_batch(take(data.pool, seen)))
        actions, key = by_time(self.codecs.actions.to_vectors(take(data.actions, steps.ravel()))), jax.random.key(seed)
        state = after_context(self.predictor, take(real, np.s_[: context + 1]), actions[:context], key)
        forecast = jax.device_get(rolled_out(self.predictor, state, actions[context:], key, 0)[1])
        real = take(real, np.s_[context:])
        imagined = {name: np.concatenate([real[name][:1], forecast.observations[name]]) for name in real}
        return Comparison(layout, real, imagined, data.rewards[steps[context:]], forecast.reward)

    def picture(self, out: Location, data: Dataset | None = None, **options: Any) -> None:
        """Draw what `compare` gives: a new .png or, for a model of images, a .gif or .webp that moves."""
        from reverie.worlds.pictures import save_comparison  # Matplotlib is slow to import

        save_comparison(out, lambda: self.compare(data, **options))

    def encoded(self, actions: Sequence[Any]) -> np.ndarray:
        """As [time, 1, width]."""
        try:
            batch = batched(self.action_space, actions)
        except (LookupError, TypeError, ValueError) as error:
            raise ReverieError(
                f"An action does not have the form of {self.action_space} ({error}). Correct it."
            ) from error
        vectors, layout = self.codecs.actions.to_vectors(batch), self.codecs.actions.layout
        if not np.isfinite(vectors).all() or (vectors[:, layout.reals :].sum(1) != len(layout.classes)).any():
            raise ReverieError(f"An action is not finite, or is not one of {self.action_space}. Correct it.")
        return vectors[:, None]

    def decoded(self, forecast: Forecast) -> Prediction:
        observations, rewards, endings = take(jax.device_get(forecast), np.s_[:, 0])
        return Prediction(self.codecs.observations.decode(observations), rewards, endings)


class ModelEnv(gym.Env):
    def __init__(self, world: LearnedWorld, horizon: int) -> None:
        self.observation_space, self.action_space = world.observation_space, world.action_space
        self._world, self._horizon, self._state = world, horizon, None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """`options` may give the "observation" to start from."""
        super().reset(seed=seed)
        world, codec = self._world, self._world.codecs.observations
        if options and "observation" in options:
            first = codec.encode([options["observation"]])
        else:
            first = take(world.starts, self.np_random.integers(len(jax.tree.leaves(world.starts)[0]), size=1))
        self._key, self._steps = jax.random.key(self.np_random.integers(2**31)), 0
        nothing = np.zeros((0, 1, world.codecs.actions.layout.width), np.float32)
        self._state = after_context(world.predictor, take(first, None), nothing, self._key)
        return codec.decode(first)[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._state is None:
            raise gym.error.ResetNeeded("Call reset before step.")
        world = self._world
        self._state, forecast = rolled_out(
            world.predictor, self._state, world.encoded([action]), self._key, self._steps
        )
        (observation,), (reward,), (ending,) = world.decoded(forecast)
        self._steps, terminated = self._steps + 1, bool(self.np_random.random() < ending)
        return observation, float(reward), terminated, self._steps >= self._horizon and not terminated, {}
