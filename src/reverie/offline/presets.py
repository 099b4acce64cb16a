"""Where settings come from: the paper's table or the data's sizes, and then the user."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from reverie.core.options import differences, from_options, to_options
from reverie.data.config import DATA_OPTIONS
from reverie.offline.config import CollectConfig, OfflineConfig
from reverie.ppo.config import PPOConfig

if TYPE_CHECKING:
    from reverie.core.layouts import ActionLayout, ObservationLayout

Options = dict[str, Any]

# The paper's Table 3. In every task γ = 0.99, λ = 0.95, ε = 0.2 and the value weight is 0.5, as in `PPOConfig`.
COLUMNS = ("learning_rate", "envs", "steps", "epochs", "minibatches", "entropy_weight", "max_gradient_norm", "anneal")
TABLE = {
    "acrobot": (5e-4, 16, 500_000, 4, 4, 0.01, 1.0, True),
    "cartpole": (2.5e-4, 4, 500_000, 4, 4, 0.01, 0.5, True),
    "hopper": (3e-4, 512, 500_000_000, 4, 32, 0.0, 0.5, False),
    "mountaincar": (1e-3, 16, 500_000, 64, 4, 0.003, 1.0, True),
    "pendulum": (1e-3, 32, 10_000_000, 4, 4, 0.01, 1.0, True),
}
# Inferred. The table has no rollout length: these are from its first author's configs, or else PureJaxRL's.
ROLLOUT_LENGTHS = {"acrobot": 128, "cartpole": 125, "hopper": 10, "mountaincar": 128, "pendulum": 20}
PAPER_NETWORK = {"recurrent_size": 256, "width": 128, "advantage_floor": 1e-8}  # the last two are PureJaxRL's
PAPER_METHOD: Options = {
    **{"noise": "shared", "out_of_range": "clip", "logged_starts": 0.0},
    **{
        "model_loss": "squared",
        "history": 1,
        "tether": 0.0,
        "caution": 0.0,
        "start_from": "scratch",
        "deliver": "last",
    },
    # Inferred: JaxUED's sampler, and the usual size of a dynamics model.
    **{"temperature": 0.3, "staleness": 0.3, "score_rate": 1.0},
    **{"models": 10, "model_width": 256, "model_depth": 4, "model_updates": 20_000, "model_learning_rate": 1e-3},
}
INCIDENTAL = ("seed", "method", "transitions", "horizon", "candidates", "log_every", "eval_every", "checkpoint_seconds")
"""Options that the paper varies, or that are no part of its protocol. Nor are those that describe the data."""

LAPTOP: Options = {"target_kl": 0.02}
LARGE = 10
"""A task is large if its observation and action have more entries than this between them."""
LAPTOP_LARGE: Options = {"model_width": 128, "model_updates": 10_000, "model_learning_rate": 5e-3, "steps": 2_000_000}


def paper_ppo(task: str) -> Options:
    return dict(zip(COLUMNS, TABLE[task], strict=True)) | {"rollout_length": ROLLOUT_LENGTHS[task], **PAPER_NETWORK}


def laptop_options(observations: ObservationLayout, actions: ActionLayout, lifetime: int = 1) -> Options:
    """Where episodes can terminate, `lifetime` is their horizon. A policy must then look far enough to last it."""
    sizes = LAPTOP_LARGE if observations.real_width + actions.width > LARGE else {}
    return sizes | {"discount": max(PPOConfig.discount, 1 - 3 / lifetime)}


def resolve(given: Mapping[str, Any], suited: Mapping[str, Any] | None = None) -> OfflineConfig:
    """The whole config for the checked options `given`. `suited` stands in where there is no preset."""
    base = paper_ppo(given["preset"]) | PAPER_METHOD if given.get("preset") else LAPTOP | dict(suited or {})
    config = from_options(OfflineConfig, {**base, **given})
    return from_options(OfflineConfig, to_options(config) | {"steps": config.ppo.whole_updates(config.run.steps)})


def departures(config: OfflineConfig) -> dict[str, dict[str, Any]]:
    """The options in which a run differs from its preset, with both values."""
    if config.run.preset is None:
        return {}
    published = to_options(resolve({"preset": config.run.preset}))
    return differences(config, published, {*INCIDENTAL, *DATA_OPTIONS})


def resolve_collection(given: Mapping[str, Any]) -> CollectConfig:
    base = paper_ppo(given["preset"]) if given.get("preset") else {"envs": PPOConfig.envs // 2}
    if "steps" in base:
        base["train_steps"] = base.pop("steps")
    return from_options(CollectConfig, {**base, **given})
