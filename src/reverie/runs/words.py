"""Figures and settings, put into words."""

from collections.abc import Mapping, Sequence
from typing import Any

AGENT_TITLES = {"dreamer": "DreamerV3", "storm": "STORM"}


def aligned(lines: Mapping[str, object]) -> str:
    """Labelled texts in one column, without those that are empty."""
    texts = {label: str(text).replace("\n", "\n" + " " * 14) for label, text in lines.items()}
    return "\n".join(f"{label:<14}{text}" for label, text in texts.items() if text)


def in_bytes(size: float) -> str:
    unit, scale = next(
        pair for pair in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if size >= pair[1] or pair[0] == "kB"
    )
    return f"{size / scale:,.{1 if size < 10 * scale else 0}f} {unit}"


def in_time(seconds: float) -> str:
    units = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))
    unit, scale = next(pair for pair in units if seconds >= 2 * pair[1] or pair[1] == 1)
    return f"{seconds / scale:,.0f} {unit}"


def column_list(columns: Mapping[str, Sequence[str]]) -> str:
    """In the form that --columns takes."""
    return " ".join(f"{role}={','.join(names)}" for role, names in columns.items())


def preset_line(preset: str | None, departures: Mapping[str, Mapping[str, object]]) -> dict[str, str]:
    changes = ", ".join(f"{name} {values['used']} (not {values['preset']})" for name, values in departures.items())
    return {"preset": f"{preset}, except {changes}" if changes else preset or ""}


def leaning_of(options: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> str:
    """Why the world model of a run with these rows of metrics may predict too much reward, if it may."""
    if options.get("optimism") in ("dynamics", "both"):
        return "trained with optimism about its dynamics"
    explores = options.get("optimism") == "reward" and options["beta"] > 0
    if explores and (not rows or rows[-1]["step"] < options["steps"]):
        return "saved before the end of a run whose exploration replays rare rewards more often than they occur"
    return ""


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
