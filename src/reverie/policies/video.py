"""Recording a policy as an animated picture, which needs no video encoder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from reverie.envs.batch import Envs
from reverie.errors import ReverieError
from reverie.policies.policy import Policy
from reverie.storage import Location, new_file, replacing

FORMATS = {".gif": "GIF", ".webp": "WEBP", ".png": "PNG"}
MOST_FRAMES = 1000
"""A longer episode is shown faster."""
LARGEST_SIDE = 480


def new_picture(out: Location) -> Path:
    if Path(out).suffix.lower() not in FORMATS:
        raise ReverieError(f"Cannot write {Path(out).name}. Give a name that ends in {', '.join(FORMATS)}.")
    return new_file(out)


def as_picture(pixels: np.ndarray) -> Image.Image:
    """[height, width, channels] in colour if they are three, and otherwise with its channels side by side."""
    pixels = np.asarray(pixels, np.uint8)
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    groups = np.split(pixels, pixels.shape[2] // 3, 2) if pixels.shape[2] % 3 == 0 else np.moveaxis(pixels, 2, 0)
    return Image.fromarray(np.hstack(list(groups))).convert("RGB")


def save_animation(path: Path, frames: Sequence[Image.Image], milliseconds: int = 33) -> None:
    with replacing(path) as file:
        options = {"save_all": True, "append_images": frames[1:], "duration": milliseconds, "loop": 0}
        frames[0].save(file, FORMATS[path.suffix.lower()], **options)


@contextmanager
def filming(out: Location | None, envs: Envs, policy: Policy) -> Iterator[Callable[[Any], None] | None]:
    """A function that takes a frame: the environment's own picture, or else the images that it shows the policy."""
    if out is None:
        yield None
        return
    path, frames, calls, stride = new_picture(out), list[Image.Image](), 0, 1

    def watch(observation: Any) -> None:
        nonlocal calls, stride
        if calls % stride == 0:
            frames.append(frame_of(envs, policy, observation))
            if len(frames) > MOST_FRAMES:
                frames[:], stride = frames[::2], 2 * stride
        calls += 1

    yield watch
    save_animation(path, frames)


def frame_of(envs: Envs, policy: Policy, observation: Any) -> Image.Image:
    try:
        pixels = envs.copies.render()
    except NotImplementedError:
        pixels = None
    except gym.error.DependencyNotInstalled as error:
        raise ReverieError(f"The environment cannot draw itself: {error}") from error
    if isinstance(pixels, np.ndarray):
        pixels = pixels[..., :3] if pixels.ndim == 3 else pixels
    else:
        pixels = policy.codecs.observations.encode([observation]).get("image", [None])[0]
    if pixels is None:
        raise ReverieError(
            "The environment draws no picture. Make it with render_mode='rgb_array', or leave out video."
        )
    picture = as_picture(pixels)
    picture.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
    return picture
