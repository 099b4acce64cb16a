import pytest

from reverie.core.layouts import ActionLayout, ObservationLayout
from reverie.core.options import to_options
from reverie.online.presets import departures, resolve

COLUMNS = ("recurrent_size", "envs", "action_repeat", "train_ratio", "image_size", "grayscale", "all_actions", "pixels")
PUBLISHED = {"batch_size": 16, "sequence_length": 64, "imagination_starts": None, "learning_rate": 4e-5}
PUBLISHED |= {"learning_rate_decay": 0, "warmup_updates": 1000, "pixel_loss": "squared", "vector_weight": 1}
PUBLISHED |= {"optimism": "dynamics", "alpha": 1e-4, "eta": 3e-6, "reach": "transition", "start_at_mean_colour": False}
PUBLISHED |= {"magnify": False}


@pytest.mark.parametrize(
    ("preset", "suite", "row"),
    [
        ("atari100k", "atari", (8192, 1, 4, 256, 64, False, False, False)),
        ("atari", "atari", (8192, 16, 4, 32, 96, True, True, False)),
        ("dmc-proprio", "dmc", (512, 16, 1, 1024, 64, False, False, False)),
        ("dmc-vision", "dmc", (8192, 16, 1, 256, 64, False, False, True)),
    ],
)
def test_presets_hold_the_published_settings_whatever_the_spaces(preset, suite, row):
    config = resolve({"preset": preset}, suite, ObservationLayout((("x", 2),), image=(64, 64, 3)), ActionLayout(1))
    assert to_options(config).items() >= (dict(zip(COLUMNS, row, strict=True)) | PUBLISHED).items()
    assert departures(config) == {}


@pytest.mark.parametrize("agent", ["dreamer", "storm", "custom"])
@pytest.mark.parametrize(
    ("given", "optimism"),
    [
        ({}, "reward"),
        ({"beta": 1}, "reward"),
        ({"alpha": 0.1}, "dynamics"),
        ({"alpha_schedule": "linear", "beta": 1}, "both"),
        ({"preset": "atari100k"}, "dynamics"),
        ({"preset": "atari100k", "beta": 1}, "both"),
        ({"alpha": 0.1, "beta": 1, "optimism": "none"}, "none"),
    ],
)
def test_an_option_of_optimism_turns_its_kind_on(agent, given, optimism):
    assert resolve({"agent": agent, **given}).optimism.optimism == optimism


def test_departures_name_what_was_changed():
    config = resolve({"preset": "atari100k", "size": "1m", "sticky_actions": 0.0, "seed": 3}, "atari")
    assert departures(config) == {
        "size": {"used": "1m", "preset": "200m"},
        "sticky_actions": {"used": 0, "preset": 0.25},
    }


def test_a_preset_leaves_another_suites_environment_alone():
    config = resolve({"preset": "atari100k"}, None)
    assert (config.env.action_repeat, config.run.train_ratio) == (None, 256)


def test_defaults_follow_the_spaces_and_give_way_to_the_user():
    narrow, wide = (ObservationLayout(reals=(("x", size),)) for size in (4, 400))
    assert resolve({}, None, narrow).model.vector_weight > resolve({}, None, wide).model.vector_weight == 16
    assert resolve({}, None, narrow, ActionLayout(reals=1)).run.train_ratio > resolve({}, None, narrow).run.train_ratio
    assert resolve({"size": "200m"}).learner.learning_rate == resolve({}).learner.learning_rate / 16
    assert resolve({"size": "200m", "width": 5, "vector_weight": 2}, None, narrow).model.width == 5
