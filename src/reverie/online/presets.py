"""Where settings come from: a benchmark's preset or the task's spaces, then a size, then the user."""

from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from reverie.core.options import checked_fields, checked_options, differences, from_options, option_names, to_options
from reverie.envs.config import SUITE_OPTIONS, EnvConfig
from reverie.errors import ReverieError
from reverie.online.config import CustomTrainConfig, OnlineConfig, RunConfig
from reverie.online.dreamer.config import DreamerTrainConfig
from reverie.online.storm.config import StormTrainConfig
from reverie.runs.config import ADJUSTABLE

if TYPE_CHECKING:
    from reverie.core.layouts import ActionLayout, ObservationLayout

Options = dict[str, Any]

CONFIGS: dict[str, type[OnlineConfig]] = {
    "dreamer": DreamerTrainConfig,
    "storm": StormTrainConfig,
    "custom": CustomTrainConfig,
}


def published_size(width: int) -> Options:
    return {
        **{"recurrent_size": 8 * width, "blocks": 8, "latents": 32, "classes": width // 16},
        **{"width": width, "depth": 3, "conv_channels": width // 16, "reward_bins": 255},
        **{"actor_critic_width": width, "actor_critic_depth": 3, "value_bins": 255},
    }


WIDTHS = {"1m": 64, "12m": 256, "25m": 384, "50m": 512, "100m": 768, "200m": 1024, "400m": 1536}

# The paper names neither its revision of DreamerV3 nor a size, ratio or stickiness. These are the settings of the
# authors' current code, which fits the paper's baselines best, with the paper's budgets.
ATARI = {"size": "200m", "action_repeat": 4, "sticky_actions": 0.25, "eval_episodes": 20}
DMC = {"envs": 16, "action_repeat": 1, "eval_episodes": 20}
PRESETS: dict[str, Options] = {
    "atari100k": {**ATARI, "steps": 100_000, "envs": 1, "train_ratio": 256},
    "atari": {**ATARI, "steps": 50_000_000, "envs": 16, "train_ratio": 32}
    | {"image_size": 96, "grayscale": True, "all_actions": True},
    "dmc-proprio": {**DMC, "size": "1m", "steps": 500_000, "train_ratio": 1024},
    "dmc-vision": {**DMC, "size": "200m", "steps": 1_000_000, "train_ratio": 256, "pixels": True},
}
INCIDENTAL = {*ADJUSTABLE, "seed", "precision"} - {"steps", "eval_episodes"}
"""Options that are no part of a benchmark's protocol."""

LAPTOP: Options = {
    "envs": 4,
    "train_ratio": 32,
    "reach": "head",
    "recurrent_size": 128,
    "blocks": 2,
    "latents": 16,
    "classes": 4,
    "width": 64,
    "depth": 2,
    "conv_channels": 4,
    "reward_bins": 63,
    "value_bins": 63,
    "actor_critic_width": 64,
    "actor_critic_depth": 2,
    "sequence_length": 16,
    "imagination_starts": 8,
    "actor_entropy": 3e-3,
    "pixel_loss": "cross-entropy",
    "start_at_mean_colour": True,
    "learning_rate": 1e-3,
    "learning_rate_decay": 0.9,
    "warmup_updates": 50,
    "magnify": True,
    "free_nats": 0.2,
    "vector_weight": 128,  # shared among the entries
}
LAPTOP_CONTINUOUS: Options = {"train_ratio": 64, "actor_entropy": 3e-4, "discount": 0.99}
LAPTOP_PIXELS: Options = {
    "train_ratio": 16,
    "batch_size": 8,
    "sequence_length": 8,
    "learning_rate": 2e-3,
    "discount": 0.99,
    "free_nats": 1,
    "actor_entropy": 2e-2,
}

STORM: Options = {"eta": 3e-4}
STORM_ATARI: Options = {
    **{"steps": 100_000, "envs": 1, "train_ratio": 1024, "replay_capacity": 100_000, "eval_episodes": 20},
    **{"action_repeat": 4, "sticky_actions": 0.25, "noops": 0, "terminal_lives": True, "resize": "area"},
}
STORM_LAPTOP: Options = {
    **{"steps": 50_000, "envs": 4, "train_ratio": 32, "reach": "head"},
    **{"latents": 16, "classes": 8, "width": 64, "layers": 1, "heads": 4, "dropout": 0, "conv_channels": 4},
    **{"reward_bins": 63, "value_bins": 63, "actor_critic_width": 64},
    **{
        "sequence_length": 16,
        "history": 8,
        "imagination_batch": 64,
        "imagination_context": 3,
        "imagination_horizon": 12,
    },
    **{"act_on": "posterior", "separate_episodes": True, "textbook_return": True, "soft_endings": True},
    **{"discount": 0.997, "free_nats": 0, "representation_weight": 0.01, "vector_weight": 8000},
    **{"learning_rate": 2e-3, "actor_critic_learning_rate": 1e-3, "learning_rate_decay": 0.9, "actor_entropy": 3e-3},
}
STORM_LAPTOP_CONTINUOUS: Options = {"discount": 0.99}
STORM_LAPTOP_PIXELS: Options = {
    "batch_size": 4,
    "train_ratio": 16,
    "actor_entropy": 6e-2,
    "discount": 0.99,
    "start_as_hash": True,
    "latents": 32,
}

DREAMER_TABLES = LAPTOP, LAPTOP_CONTINUOUS, LAPTOP_PIXELS
STORM_TABLES = STORM_LAPTOP, STORM_LAPTOP_CONTINUOUS, STORM_LAPTOP_PIXELS


def laptop_options(
    tables: tuple[Options, Options, Options], observations: ObservationLayout | None, actions: ActionLayout | None
) -> Options:
    """Settings that learn in minutes on a CPU: the first table, with the others for continuous actions and images."""
    options = tables[0] | (tables[1] if actions and actions.reals else {})
    options |= tables[2] if observations and observations.image else {}
    # The loss is a sum over entries. With few of them it would be lost beside the divergences.
    entries = observations.vector_width if observations else 0
    return options | {"vector_weight": max(16, options["vector_weight"] / entries) if entries else 1}


def config_class(agent: Any) -> type[OnlineConfig]:
    return CONFIGS[checked_fields(fields(RunConfig), {"agent": agent})["agent"]]


def checked_for(agent: Any, options: Mapping[str, Any]) -> Options:
    """`options`, validated. One that only another agent has is refused as such."""
    own = option_names(config_class(agent))
    for other, config in CONFIGS.items():
        for name in (options.keys() & option_names(config)) - own:
            raise ReverieError(f"The option {name} is for the agent {other}, not {agent}. Leave it out.")
    return checked_options(config_class(agent), options)


def resolve(
    given: Mapping[str, Any],
    suite: str | None = None,
    observations: ObservationLayout | None = None,
    actions: ActionLayout | None = None,
) -> Any:
    """The whole config for the checked options `given`. Its `env` section does not depend on the spaces."""
    agent, preset = given.get("agent", RunConfig.agent), given.get("preset")
    if agent == "storm":
        if given.get("size") or preset not in (None, "atari100k"):
            raise ReverieError("STORM has one published setting. Give --preset atari100k, or no preset or size.")
        base = STORM | (STORM_ATARI if preset else laptop_options(STORM_TABLES, observations, actions))
    else:
        base = PRESETS[preset] if preset else laptop_options(DREAMER_TABLES, observations, actions)
        size = given.get("size") or base.get("size")
        if size and not preset:
            base["learning_rate"] *= LAPTOP["width"] / WIDTHS[size]
        base, given = base | (published_size(WIDTHS[size]) if size else {}), {**given, "size": size}
    base |= {"envs": 1} if given.get("updates_between_episodes") else {}
    base |= implied_optimism(given)
    taken = base.keys() & option_names(CONFIGS[agent])
    if preset and suite != preset_suite(preset):  # another environment takes the agent's settings alone
        taken -= {field.name for field in fields(EnvConfig)}
    return from_options(CONFIGS[agent], {name: base[name] for name in taken} | dict(given))


def implied_optimism(given: Mapping[str, Any]) -> Options:
    """An option of one kind of optimism turns that kind on, where it would otherwise be ignored."""
    on_dynamics = given.get("preset") or given.keys() & {"alpha", "eta", "alpha_schedule", "reach"}
    return {"optimism": ("both" if "beta" in given else "dynamics") if on_dynamics else "reward"}


def preset_suite(preset: str) -> str:
    return next(suite for suite in SUITE_OPTIONS if preset.startswith(suite))


def require_applicable(given: Mapping[str, Any], suite: str | None) -> None:
    """Refuse an option that the environment would ignore."""
    for owner, names in SUITE_OPTIONS.items():
        for name in names:
            if owner != suite and name in given and given[name] != getattr(EnvConfig, name):
                raise ReverieError(f"The option {name} applies to {owner}/ environments only. Leave it out.")


def departures(config: OnlineConfig) -> dict[str, dict[str, Any]]:
    """The options in which a run differs from its preset, with both values."""
    preset, size = config.run.preset, config.run.size
    if preset is None:
        return {}
    published = to_options(resolve({"preset": preset, "agent": config.run.agent}, preset_suite(preset)))
    if size:  # another size is one departure, not one for each width
        published |= published_size(WIDTHS[size])
    return differences(config, published, INCIDENTAL)
