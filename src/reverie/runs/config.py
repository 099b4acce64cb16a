"""What the configs of all kinds of run have in common."""

ADJUSTABLE = (
    "steps",
    "eval_every",
    "eval_episodes",
    "log_every",
    "checkpoint_seconds",
    "workers",
    "devices",
    "replay_memory",
    "replay_place",
)
"""The options that may change when a run is resumed."""


CODE_OPTIONS = ("agent", "alpha_schedule")
"""The options that may be given as code, or name some."""
