"""What a rule is given: a job's ranks, and the comparisons between them that several rules use."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from stepwatch.diagnose.finding import GpuThrottling, MemorySamples
from stepwatch.diagnose.own_times import OwnTimes
from stepwatch.diagnose.peer_pauses import PeerPauses
from stepwatch.segment.reader import RankView


@dataclass(frozen=True)
class Job:
    """One job's ranks, on this node or in its record, the ended ones included."""

    ranks: Sequence[RankView]
    gpu_throttling: GpuThrottling = field(default_factory=dict)
    memory: MemorySamples = field(default_factory=dict)

    @cached_property
    def live_ranks(self) -> list[RankView]:
        return [view for view in self.ranks if view.alive]

    @cached_property
    def has_pipeline(self) -> bool:
        return any(view.snapshot.layout.stage is not None for view in self.live_ranks)

    @cached_property
    def peer_pauses(self) -> PeerPauses:
        return PeerPauses(self.ranks)

    @cached_property
    def peer_groups(self) -> list[OwnTimes]:
        """Each set of ranks that do the same work, such as those of one pipeline stage."""
        return self._grouped(lambda view: view.snapshot.breakdown.group)

    @cached_property
    def synchronous_groups(self) -> list[OwnTimes]:
        """Each set of ranks that wait for each other in every step: peers, or all the stages of a pipeline."""
        if not self.has_pipeline:
            return self.peer_groups
        return self._grouped(lambda view: view.snapshot.layout.stage is not None or view.snapshot.breakdown.group)

    def _grouped(self, key: Callable[[RankView], Hashable]) -> list[OwnTimes]:
        groups = defaultdict(list)
        for view in self.live_ranks:
            if view.snapshot.breakdown.wait_seconds is not None and not view.snapshot.layout.stage_unknown:
                groups[key(view), view.snapshot.breakdown.clock].append(view)
        return [OwnTimes(views) for views in groups.values() if len(views) > 1]
