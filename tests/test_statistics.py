"""The expected values are those of rliable 1.2.0 for these scores."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reverie.studies import published, statistics
from reverie.studies.statistics import bootstrap

OURS = [
    [0.6, 0.0, 1.2, 0.2, 2.3, 0.3, 1.3],
    [1.0, 0.1, 0.2, 1.1, 0.7, 2.2, 0.2],
    [0.3, 0.3, 0.3, 0.1, 0.5, 0.7, 0.5],
    [1.6, 0.8, 0.1, 1.7, 0.1, 2.0, 0.6],
    [0.2, 0.5, 0.4, 0.7, 0.8, 1.0, 0.3],
    [0.2, 0.2, 0.6, 1.8, 0.1, 0.5, 0.1],
]
THEIRS = [
    [0.0, 1.3, 1.3, 0.5, 0.9],
    [0.8, 2.3, 0.2, 0.5, 0.0],
    [0.8, 0.0, 1.4, 0.1, 1.0],
    [0.3, 1.7, 0.3, 0.4, 0.4],
    [0.0, 1.6, 0.4, 2.3, 0.6],
    [1.6, 1.9, 0.9, 0.1, 0.1],
]
scores = st.lists(st.lists(st.integers(-5, 5), min_size=1, max_size=6), min_size=3, max_size=3)


@pytest.mark.parametrize(
    ("statistic", "methods", "value", "interval"),
    [
        (statistics.mean, [OURS], 0.67619048, (0.5119, 0.8548)),
        (statistics.median, [OURS], 0.67142857, (0.4429, 0.8643)),
        (statistics.iqm, [OURS], 0.5, (0.3591, 0.7)),
        (statistics.optimality_gap, [OURS], 0.47142857, (0.3714, 0.569)),
        (statistics.probability_of_improvement, [OURS, THEIRS], 0.47142857, (0.3333, 0.6143)),
    ],
)
def test_aggregates_and_their_intervals(statistic, methods, value, interval):
    estimate = bootstrap(statistic, *methods)
    assert estimate.value == pytest.approx(value, abs=1e-8)
    assert estimate[1:] == pytest.approx(interval, abs=0.012)


def test_profiles():
    share, *band = bootstrap(lambda runs: statistics.profile(runs, [0, 0.3, 0.5, 1]), OURS, samples=2000)
    np.testing.assert_allclose(share, [0.97619048, 0.57142857, 0.45238095, 0.21428571], atol=1e-8)
    np.testing.assert_allclose(band, [[0.929, 0.429, 0.310, 0.118], [1, 0.714, 0.595, 0.333]], atol=1.05 / 42)


@given(scores, scores)
def test_one_method_improves_as_often_as_the_other_does_not(first, second):
    improvement = statistics.probability_of_improvement
    assert improvement(first, second) + improvement(second, first) == pytest.approx(1)


def test_a_paired_difference_is_blind_to_what_the_seeds_share():
    ours, theirs = [{0: 1.0, 1: 101.0, 2: 51.0, 7: 9.0}], [{2: 50.0, 1: 100.0, 0: 0.0}]
    assert statistics.paired_difference(ours, theirs) == (1, 1, 1)
    assert statistics.paired_difference([{0: 1.0}], [{1: 1.0}]) is None
    assert statistics.standard_error([1, 3, 5, 7]) == pytest.approx((20 / 3) ** 0.5 / 2)


@pytest.mark.parametrize(
    ("agent", "percent"), {"DreamerV3": 97.45, "O-DreamerV3": 152.68, "STORM": 75.9, "O-STORM": 80.68}.items()
)
def test_the_published_games_give_the_published_means(agent, percent):
    games = published.table("atari100k")[agent]
    human = [statistics.normalised([score], *published.known_range(game)) for game, score in games.items()]
    assert (len(human), round(100 * statistics.mean(human), 2)) == (26, percent)
