"""Chooses the steps of a job that are compared, and estimates how exactly they give its speed.

Steps that follow each other are alike, so their spread would understate the noise. The noise is therefore taken from
the means of a few long blocks of steps. This is known as the method of batch means.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from stepwatch.diagnose.stretches import Stretch, step_count, step_seconds
from stepwatch.segment.history import HistoryPoint

Block = list[Stretch]

_MIN_STEPS = 10
_WARM_UP_STEPS = 8  # or a third of the steps, if that is less
_STILL_WARMING_UP = 1.1  # times the step time of the job's second half
_BLOCKS = 10
# A block is an outlier if it is slower than the median by both of these.
_OUTLIER_SHARE = 0.03
_OUTLIER_DEVIATIONS = 6.0  # median absolute deviations, which is about four standard deviations
_BLOCKS_PER_OUTLIER = 5  # with more outliers than one in this many, they are part of how the job runs
# Student's t for 95% confidence, from one degree of freedom up.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)


def cut_blocks(points: Sequence[HistoryPoint]) -> list[Block]:
    """Cut a history into blocks of about equally many steps, without the warm-up and without captures."""
    if not points or points[-1].steps < _MIN_STEPS:
        return []
    first = min(_WARM_UP_STEPS, points[-1].steps // 3)
    stretches = [(a, b) for a, b in pairwise(points) if a.steps >= first and a.capture == b.capture]
    if not stretches:
        return []
    middle = (stretches[0][0].steps + stretches[-1][1].steps) / 2
    usual = median(step_seconds(each) for each in stretches if each[1].steps > middle)
    while stretches[0][1].steps <= middle and step_seconds(stretches[0]) > _STILL_WARMING_UP * usual:
        del stretches[0]

    blocks: defaultdict[int, Block] = defaultdict(list)
    done, steps = 0.0, sum(map(step_count, stretches))
    for stretch in stretches:
        blocks[int(_BLOCKS * (done + step_count(stretch) / 2) / steps)].append(stretch)
        done += step_count(stretch)
    return list(blocks.values())


def total(block: Block, column: str) -> float:
    gain: float = sum(getattr(last, column) - getattr(first, column) for first, last in block)
    return gain


def without_outliers(blocks: Sequence[Block]) -> list[Block]:
    """Drop one or two blocks that something has held up. Slow blocks that keep coming stay."""
    means = [total(block, "elapsed") / total(block, "steps") for block in blocks]
    usual = median(means)
    limit = usual + max(_OUTLIER_SHARE * usual, _OUTLIER_DEVIATIONS * median(abs(mean - usual) for mean in means))
    kept = [block for block, mean in zip(blocks, means, strict=True) if mean <= limit]
    return kept if len(blocks) - len(kept) <= len(blocks) // _BLOCKS_PER_OUTLIER else list(blocks)


def margin(blocks: Sequence[Block], column: str) -> float:
    """Return half the 95% confidence interval of the time per step, token or sample, as a share of that time.

    `column` says which. It must have grown, and there must be at least two blocks.
    """
    pairs = [(total(block, "elapsed"), total(block, column)) for block in blocks]
    seconds, count = sum(each for each, _ in pairs), len(pairs)
    rate = seconds / sum(work for _, work in pairs)
    variance = count / (count - 1) * sum((each - rate * work) ** 2 for each, work in pairs)
    return _T[count - 2] * math.sqrt(variance) / seconds
