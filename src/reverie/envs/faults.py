"""Playing an environment at random, to see what looks wrong with it."""

import time
from typing import Any

import numpy as np

from reverie.core.spaces import leaves
from reverie.envs.stream import EnvStream, Episode, Step
from reverie.errors import ReverieError

SECONDS, STEPS = 4.0, 8000


def examined(stream: EnvStream, replaying: bool) -> dict[str, Any]:
    steps: list[Step] = []
    episodes, notes, decisions, began = list[tuple[Episode, bool]](), [], 0, time.monotonic()
    try:
        while decisions < STEPS and (time.monotonic() - began < SECONDS or not decisions):
            tick = stream.tick(stream.random_actions(), STEPS)
            steps.append(
                tick.step._replace(observation={k: x for k, x in tick.step.observation.items() if k != "image"})
            )
            episodes += zip(tick.ended, tick.step.terminated[tick.moved & tick.step.is_last].tolist(), strict=True)
            decisions += tick.decisions
    except ReverieError as error:
        notes.append(f"A run would stop. {error}")
    seconds, lengths = time.monotonic() - began, [episode.length for episode, _ in episodes]
    if not notes:
        notes += observation_faults(stream, steps) + outcome_faults(steps, lengths, [ended for _, ended in episodes])
        if replaying and stream.restore(stream.snapshot(), replaying=True):
            notes.append("Its episodes cannot be played again from a seed, so a resumed run begins new ones.")
    return {
        "steps": decisions,
        "episodes": len(episodes),
        "mean_return": float(np.mean([episode.total_reward for episode, _ in episodes])) if episodes else None,
        "length_range": [min(lengths), max(lengths)] if episodes else None,
        "endings": {
            "terminated": sum(ended for _, ended in episodes),
            "truncated": sum(not ended for _, ended in episodes),
        },
        "seconds_per_step": seconds / max(1, decisions),
        "notes": notes,
    }


def observation_faults(stream: EnvStream, steps: list[Step]) -> list[str]:
    codec, notes = stream.codecs.observations, []
    seen = {name: np.concatenate([step.observation[name] for step in steps]) for name in steps[0].observation}
    batches = codec.leaf_batches({**stream.example.observation, **seen})
    for leaf in leaves(codec.space, "observation"):
        if leaf.path in [camera.leaf.path for camera in codec.cameras]:
            continue
        values = batches[leaf.path].reshape(-1, leaf.size)
        if (constant := np.flatnonzero((values == values[0]).all(0))).size:
            notes.append(f"Entries {constant.tolist()[:20]} of '{leaf.name}' never changed.")
        if not leaf.classes:
            with np.errstate(over="ignore"):
                low, high = (bound.ravel().astype(np.float32) for bound in (leaf.space.low, leaf.space.high))
            if (outside := np.flatnonzero(((values < low) | (values > high)).any(0))).size:
                notes.append(f"Entries {outside.tolist()[:20]} of '{leaf.name}' left their declared bounds.")
    return notes


def outcome_faults(steps: list[Step], lengths: list[int], terminated: list[bool]) -> list[str]:
    rewards, notes = np.concatenate([step.reward[~step.is_first] for step in steps]), []
    ended = [length for length, is_terminal in zip(lengths, terminated, strict=True) if is_terminal]
    if not lengths:
        notes.append("No episode ended. If none ever does, give --time-limit.")
    if len(ended) >= 3 and ended.count(max(lengths)) >= max(3, len(ended) / 2):
        notes.append(
            f"Episodes terminate after exactly {max(lengths)} steps. If that is a time limit, return it as truncated."
        )
    if rewards.min() == rewards.max() and len(set(ended)) < 2:
        notes.append(f"Every reward was {rewards[0]:g}, so random play finds nothing to learn from.")
    return notes
