import math

import pytest

from stepwatch import wire
from stepwatch.segment import layout, recent
from stepwatch.segment.layout import StepRecord
from stepwatch.segment.ring import Ring
from stepwatch.segment.writer import SegmentWriter

STEPS = [StepRecord(n, n, 0.5, n / 2, 1.7e9 + n / 2, n / 2, 8.0 * n, 2.0 * n, 8e14 * n, 0) for n in range(1, 301)]


def from_segment(steps):
    writer = SegmentWriter()
    for step in steps:
        writer.add_step(step)
    return Ring.from_segment(bytes(writer.mapped))


def from_record(steps):
    binary = bytearray()
    return wire.decode(Ring, Ring.of(steps).to_wire(binary), bytes(binary))


def test_a_ring_that_has_wrapped_around_reads_like_a_list_of_its_newest_steps():
    ring, newest = from_segment(STEPS), STEPS[-layout.RING_STEPS :]
    assert (list(ring), list(reversed(ring)), len(ring)) == (newest, newest[::-1], len(newest))
    assert (ring[0], ring[-1], ring[-3:]) == (newest[0], newest[-1], newest[-3:])
    assert (list(ring.newest(2)), list(ring.newest(1000))) == (newest[-2:], newest)
    with pytest.raises(IndexError):
        ring[-len(newest) - 1]


@pytest.mark.parametrize("read", [from_segment, from_record])
@pytest.mark.parametrize(
    "damage",
    [{"number": -1}, *({name: value} for name in StepRecord._fields[2:-1] for value in (-1.0, math.nan, 1e300))],
    ids=str,
)
def test_a_step_with_an_impossible_number_is_left_out(read, damage):
    assert list(read([STEPS[0], STEPS[1]._replace(**damage), STEPS[2]])) == [STEPS[0], STEPS[2]]


@pytest.mark.parametrize("read", [from_segment, from_record])
def test_steps_are_put_in_order_and_huge_totals_are_kept(read):
    huge = STEPS[2]._replace(flops=1e40)
    assert list(read([STEPS[1], STEPS[0]])) == STEPS[:2]
    assert list(read([huge, STEPS[0]])) == [STEPS[0], huge]


@pytest.mark.parametrize("byte", [0, 20, layout.STEP.size])
def test_a_half_written_step_in_a_full_ring_is_the_only_one_left_out(byte):
    writer = SegmentWriter()
    for step in STEPS:
        writer.add_step(step)
    writer.mapped[layout.RING_AT + 100 * layout.STEP_SIZE + byte] ^= 1
    assert list(writer.ring()) == [step for step in STEPS[-layout.RING_STEPS :] if step.steps != 100]


@pytest.mark.parametrize("captured", [(), (250, 251)])
@pytest.mark.parametrize("count", [0, 1, 15, 300])
def test_recent_statistics_are_the_same_from_packed_and_unpacked_steps(count, captured):
    steps = [step._replace(seconds=step.steps % 7, captured=step.steps in captured) for step in STEPS[:count]]
    ring = from_segment(steps)
    assert recent.step_stats(ring) == recent.step_stats(list(ring))
    assert recent.rates(ring) == pytest.approx(recent.rates(list(ring)))
