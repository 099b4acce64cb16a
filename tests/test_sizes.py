"""Parameter counts of the published sizes."""

import pytest
from tiny import task_for

from reverie.api.agents import build_agent
from reverie.core.layouts import ActionLayout, ObservationLayout
from reverie.core.trees import count_parameters
from reverie.online.presets import resolve

VECTOR, IMAGE = ObservationLayout(reals=(("x", 24),)), ObservationLayout(image=(64, 64, 3))
CONTINUOUS, DISCRETE = ActionLayout(reals=6), ActionLayout(classes=(18,))
TOTALS = {"1m": 686_846, "12m": 10_494_158, "25m": 23_489_326, "50m": 41_650_062}
TOTALS |= {"100m": 93_468_238, "200m": 165_948_686, "400m": 372_896_398}


def agent_of(size, observations, actions):
    return build_agent(
        config := resolve({"size": size}, None, observations), task_for(config, observations, actions), None
    )


@pytest.mark.parametrize("size", TOTALS)
def test_totals(size):
    assert count_parameters(agent_of(size, IMAGE, CONTINUOUS)) == TOTALS[size]


@pytest.mark.parametrize(
    ("size", "observations", "actions", "expected"),
    [
        ("1m", VECTOR, CONTINUOUS, [10_112, 364_416, 51_096, 57_663, 41_153, 50_316, 66_111]),
        ("12m", VECTOR, CONTINUOUS, [138_752, 5_783_040, 794_136, 721_407, 656_129, 791_052, 853_503]),
        ("12m", IMAGE, CONTINUOUS, [220_416, 5_979_648, 1_272_003, 721_407, 656_129, 791_052, 853_503]),
        ("200m", IMAGE, DISCRETE, [3_492_864, 95_496_192, 20_282_115, 10_749_183, 10_488_833, 12_607_506, 12_850_431]),
    ],
)
def test_parts(size, observations, actions, expected):
    agent = agent_of(size, observations, actions)
    model = agent.model
    decoders = (model.vector_decoder, model.image_decoder)
    parts = (model.encoder, model.rssm, decoders, model.reward, model.continuation, agent.actor, agent.critic)
    assert [count_parameters(part) for part in parts] == expected


def test_storm():
    config = resolve({"agent": "storm", "preset": "atari100k"}, "atari")
    agent = build_agent(config, task_for(config, IMAGE, DISCRETE), rng=None)
    model = agent.model
    parts = (model.image_encoder, model.posterior, model.image_decoder, model.transformer.blocks, model.prior)
    parts += (model.reward, model.termination, model, *agent.behaviour, agent, model.initial_statistics())
    assert [count_parameters(part) for part in parts] == [
        *(690_624, 4_195_328, 4_884_931, 4_201_472, 525_312),
        *(657_151, 526_849, 16_513_155, 1_059_858, 1_181_439, 18_754_452, 1920),
    ]
