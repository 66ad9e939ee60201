"""How long a rank may show no activity, by what it is doing. The rank and its readers both go by these limits."""

import math

WARM_UP_STEPS = 2  # the second step still compiles, rebuilds DDP's buckets and tunes kernels

# The contexts: what a rank's training thread is doing. They are stored in snapshots.
STEP = "step"
DATA = "data"
BETWEEN_STEPS = "between_steps"
STARTUP = "startup"  # stepwatch has started, and has seen no activity yet
FIRST_STEPS = "first_steps"
EVAL = "eval"
CHECKPOINT = "checkpoint"  # in that region, or saving by the look of its stack
COMPILING = "compiling"
CAPTURE = "capture"  # starting or stopping the profiler
FINISHED = "finished"  # a trainer has finished
INTERACTIVE = "interactive"  # at a prompt or in a debugger
EXPECTED_PAUSES = frozenset({STARTUP, FIRST_STEPS, EVAL, CHECKPOINT, COMPILING, CAPTURE, FINISHED, INTERACTIVE})

# The longest gaps of these two kinds are tracked separately, whatever the context.
WAITING = "waiting"  # for other ranks
FROZEN = "frozen"  # the rank's Python threads could not run

MIN_STALL_S = 7.0
STALL_STEPS = 10
BETWEEN_STEPS_S = 60.0
KNOWN_PAUSE_S = 120.0  # for an evaluation or a checkpoint, once there are earlier ones to learn from
LONG_S = 280.0  # leaves time to log a hang within 5 minutes, which is half of NCCL's default timeout
_PAUSES_TO_LEARN_FROM = 2  # the first may be a short trial, like Lightning's sanity check

# A rank is idle well before it can be stalled.
MIN_IDLE_S = 2.0
_MAX_IDLE_S = 20.0
_IDLE_STEPS = 3


def idle_after(step_seconds: float, stall_s: float | None) -> float:
    """Return the seconds without activity after which a rank records where it is, and the daemon judges it."""
    return min(max(MIN_IDLE_S, _IDLE_STEPS * step_seconds), _MAX_IDLE_S, (stall_s or math.inf) / 3)


def loop_context(steps: int, in_step: bool, in_data: bool) -> str:
    """Return the context of a rank that has finished that many steps, and is in no pause."""
    if steps < WARM_UP_STEPS:
        return FIRST_STEPS
    if in_data:
        return DATA
    return STEP if in_step else BETWEEN_STEPS


def stall_limit(
    context: str, *, stall_s: float | None, step_seconds: float, longest_gap: float, earlier_pauses: int = 0
) -> float:
    """Return the seconds without activity after which a rank is stalled, unless it waits for another one.

    `longest_gap` is the longest gap to expect in this context, and `earlier_pauses` is how many of its kind have ended.
    """
    if context in (INTERACTIVE, FINISHED):
        return math.inf
    if stall_s and context not in (STARTUP, CHECKPOINT, COMPILING, CAPTURE):
        return stall_s
    if context in EXPECTED_PAUSES:
        least = KNOWN_PAUSE_S if earlier_pauses >= _PAUSES_TO_LEARN_FROM else LONG_S
    else:
        least = BETWEEN_STEPS_S if context == BETWEEN_STEPS else MIN_STALL_S
    # The safety margins are capped at LONG_S. The limit exceeds it only after an earlier gap of about that length.
    with_margin = min(max(STALL_STEPS * step_seconds, 2 * longest_gap), LONG_S)
    return max(least, with_margin, 1.25 * longest_gap, stall_s or 0.0)
