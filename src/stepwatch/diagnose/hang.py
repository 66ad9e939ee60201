"""Finds the collective in which a job hangs, and the ranks that it waits for, from the flight recorder's evidence.

With a device, a host launches collectives far ahead and stops wherever it next synchronises. So neither its position
nor its count of launches tells a stuck rank from a waiting one. What has completed does.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from stepwatch.formatting import printable
from stepwatch.ranks import name_ranks, parse_spans
from stepwatch.segment.collectives import GroupProgress, Operation
from stepwatch.segment.reader import RankView

_ROOTED = ("broadcast", "reduce", "scatter", "gather")  # some ranks can complete these without the others
_MAX_LISTED = 3


def has_unfinished(view: RankView) -> bool | None:
    """Return whether the rank has launched communication that has not completed, or None if that is unknown."""
    info = view.snapshot.stall_info
    return info.unfinished if info and not view.silent_seconds else None


@dataclass
class _Collective:
    """A collective that is the oldest unfinished one of its group, on at least one rank."""

    group: dict[int, GroupProgress]  # by rank, of those that have reported
    number: int
    operations: dict[int, Operation] = field(default_factory=dict)  # by rank, where it is the oldest unfinished one
    blocked: set[int] = field(default_factory=set)  # those ranks that have nothing older in any group

    @cached_property
    def variants(self) -> list[tuple[str, list[int]]]:
        """What the ranks have called, and which ranks did, with the most common call first."""
        same_name = len({each.name for each in self.operations.values()}) == 1
        ranks = defaultdict(list)
        for rank, each in self.operations.items():
            ranks[f"{each.name} of {each.tensors}" if same_name and each.tensors else each.name].append(rank)
        return sorted(ranks.items(), key=lambda variant: (-len(variant[1]), min(variant[1])))

    @cached_property
    def absent(self) -> set[int]:
        """The ranks that have not launched it, or are still in an earlier one."""
        number = self.number
        return {rank for rank, each in self.group.items() if each.launched < number or each.completed < number - 1}

    @property
    def progress(self) -> GroupProgress:
        return self.group[next(iter(self.operations))]

    @property
    def title(self) -> str:
        name = self.operations[self.variants[0][1][0]].name if len(self.variants) == 1 else "collective"
        return printable(f"{name} {self.number:,} of group {self.progress.label}")

    def left_behind(self) -> set[int]:
        """Return the ranks that have not completed it although others have, so no peer is holding them up."""
        ahead = [each.completed for each in self.group.values() if each.completed >= self.number]
        if not ahead or self.absent or any(each.name in _ROOTED for each in self.operations.values()):
            return set()
        # A network that fails in the middle of a collective may let a few ranks complete that one.
        return set(self.operations) if max(ahead) > self.number or len(ahead) > len(self.operations) else set()

    def has_member(self, rank: int) -> bool:
        try:
            return rank in self.group or any(a <= rank <= b for a, b in parse_spans(self.progress.ranks))
        except ValueError:  # the group's ranks were too many to list
            return False


class Hang:
    """What the flight recorders of a job's stopped ranks show. It is empty where they are off."""

    def __init__(self, stopped: Sequence[RankView]) -> None:
        groups: defaultdict[str, dict[int, GroupProgress]] = defaultdict(dict)
        collectives: dict[tuple[str, int], _Collective] = {}
        self._messages: dict[int, tuple[Operation, str]] = {}  # by rank, if that is its oldest unfinished operation
        for view in stopped:
            rank, info = view.identity.rank, view.snapshot.stall_info
            own = info.groups if info and not view.silent_seconds else {}
            unfinished = [operation for each in own.values() for operation in (each.collective, each.message)]
            oldest = min(filter(None, unfinished), key=lambda operation: operation.order, default=None)
            for name, each in own.items():
                groups[name][rank] = each
                if each.message and each.message is oldest:
                    self._messages[rank] = each.message, each.label
                if each.collective:
                    number = each.completed + 1
                    found = collectives.setdefault((name, number), _Collective(groups[name], number))
                    found.operations[rank] = each.collective
                    if each.collective is oldest:
                        found.blocked.add(rank)
        self._collectives = sorted(collectives.values(), key=lambda each: -len(each.blocked))
        self.left_behind = {rank for each in self._collectives for rank in each.left_behind()}
        self._mismatched = [each for each in self._collectives if len(each.variants) > 1]

    @cached_property
    def odd_ranks(self) -> set[int]:
        """The ranks that have called something other than most of their group."""
        return {
            rank
            for each in self._mismatched
            if len(each.variants[0][1]) > len(each.variants[1][1])
            for _, ranks in each.variants[1:]
            for rank in ranks
        }

    @property
    def ranks_disagree(self) -> bool:
        """Whether the ranks have made different calls, or wait in different groups for each other."""
        blocking = [each for each in self._collectives if each.blocked]
        return bool(self._mismatched) or (len(blocking) > 1 and all(each.absent for each in blocking))

    @property
    def is_joined_by_all(self) -> bool:
        """Whether a collective hangs although all of its ranks are in it."""
        return any(map(self._is_joined_by_all, self._collectives))

    @staticmethod
    def _is_joined_by_all(collective: _Collective) -> bool:
        return len(collective.variants) == 1 and len(collective.blocked) >= collective.progress.size

    def describe(self, culprits: set[int]) -> str:
        """Return a clause on the collective that hangs, or "". `culprits` is empty if nobody is to blame."""
        for each in self._mismatched:
            calls = [f"{name_ranks(ranks)} called {printable(call)}" for call, ranks in each.variants[:_MAX_LISTED]]
            return f"{each.title} is mismatched: {', and '.join(calls)}"
        blocking = [each for each in self._collectives if each.blocked - culprits]
        for each in blocking:
            unreported = {rank for rank in culprits - each.group.keys() if each.has_member(rank)}
            if missing := (each.absent & culprits) | unreported:
                return f"{each.title} waits for {name_ranks(missing)}"
        for rank, (message, label) in self._messages.items():
            if message.peer in culprits and rank not in culprits:
                return printable(f"rank {rank}'s {message.name} in group {label} waits for rank {message.peer}")
        for each in filter(self._is_joined_by_all, blocking):
            return f"{each.title} has not completed, although {name_ranks(each.blocked)} have all launched it"
        waits = [f"{each.title} waits for {name_ranks(each.absent)}" for each in blocking if each.absent]
        pending = [f"{each.title} has not completed" for each in blocking or self._collectives]
        return ", and ".join(waits[:_MAX_LISTED] or pending[:1])
