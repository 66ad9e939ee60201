import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwatch.segment.histogram import BUCKETS, EDGES, Histogram, edge_indexes

durations = st.lists(st.floats(-6, 4.5).map(lambda power: 10**power) | st.sampled_from(EDGES[1:]), min_size=1)


def filled(*batches):
    histogram = Histogram()
    for batch in batches:
        histogram.add(list(batch))
    return histogram


@given(durations, durations, st.sampled_from([0.01, 0.5, 0.9, 0.99, 1.0]))
def test_quantiles_are_within_one_percent_from_a_microsecond_to_hours(first, second, quantile):
    ordered = sorted(first + second)
    exact = ordered[math.ceil(round(len(ordered) * quantile, 6)) - 1]
    assert filled(first, second).quantile(quantile) == pytest.approx(exact, rel=0.01, abs=0)


@given(durations)
def test_coarse_buckets_count_exactly_the_values_up_to_their_edge(values):
    indexes = edge_indexes(-10, 10, per_doubling=4)
    expected = [sum(value <= EDGES[index] for value in values) for index in indexes]
    assert filled(values).cumulative(indexes) == [*expected, len(values)]


def test_values_out_of_range_are_counted_in_bounded_memory_and_give_no_wrong_quantile():
    histogram = filled([0.0, 1e-9, 1e9])
    assert (histogram.count, len(histogram.counts)) == (3, BUCKETS)
    assert histogram.quantile(1.0) is None
    assert Histogram().quantile(0.5) is None
