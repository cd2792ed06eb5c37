"""The arithmetic behind the studies' headline figures."""

import pytest

from benchmarks.studies.recovery import format_recovered_fraction
from benchmarks.studies.time_to_quality import interpolate_time_to_quality


@pytest.mark.parametrize(
    ("target_quality", "expected"), [(0.1, 1), (0.5, 1), (0.6, 1.5), (0.7, 2), (0.8, 3.5), (0.95, None)]
)
def test_time_to_quality_interpolates_first_crossing(target_quality, expected):
    assert interpolate_time_to_quality(target_quality, [1, 2, 3, 4], [0.5, 0.7, 0.7, 0.9]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("full", "post_training", "trained", "expected"),
    [
        ([20], [30], [23], "70%"),
        ([0.8, 0.6], [0.7, 0.5], [0.68, 0.48], "-20%"),
        ([0.8, 0.6], [0.81, 0.57], [0.8, 0.6], "no clear gap"),
    ],
)
def test_recovered_fraction_requires_gap_above_seed_deviation(full, post_training, trained, expected):
    assert format_recovered_fraction(full, post_training, trained) == expected
