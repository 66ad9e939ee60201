"""Finds a rank's place in a parallel job, from its models' DTensors, its pipeline schedule and its process groups."""

import math
import re
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import nn

from stepwatch.log import ErrorGuard
from stepwatch.ranks import format_ranks
from stepwatch.segment.snapshot import Layout
from stepwatch.torch_private import distributed_api, layout_api
from stepwatch.tracing.topology import Topology

DATA_PARALLEL = "dp"
TENSOR = "tp"
PIPELINE = "pp"
EXPERT = "ep"

# The usual names of mesh dimensions. The ranks along the first kind work on the same batch.
_SHARES_BATCH = re.compile(r"tp|cp|pp|mp|(tensor|context|pipeline|model)(_parallel)?", re.IGNORECASE)
_SPLITS_BATCH = re.compile(r"dp|(\b|_)ep|etp|data|batch|replica|shard|expert", re.IGNORECASE)
_MAX_RANKS_TEXT = 200
_MAX_GROUPS = 16

_guard = ErrorGuard("the job's layout is not known after an error ({error}), so a shared batch may be counted twice")


class LayoutFinder:
    """Only the training thread changes it. It keeps no model, schedule or process group alive."""

    def __init__(self) -> None:
        self.layout = Layout()
        self.labels: dict[str, str] = {}  # by torch's name for the process group
        self.fsdp_is_alone = False  # the job has several ranks, but FSDP's meshes have only this one
        self._models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._schedule: weakref.ref[Any] | None = None
        self._given: tuple[int, Topology | None] = (0, None)
        self._is_stale = False

    def add_model(self, model: nn.Module) -> None:
        """The model is read at the next `update`, because the job may still parallelise it."""
        self._models[id(model)] = model
        self._is_stale = True

    def add_schedule(self, schedule: Any) -> None:
        """A schedule is about to run. A second one, as for validation, has the same stages."""
        if self._schedule is None or self._schedule() is None:
            with _guard:
                self._schedule = weakref.ref(schedule)
                for stage in layout_api.stages_of(schedule):
                    self.add_model(stage.submod)
            self.update(*self._given)

    def update(self, rank: int, topology: Topology | None, is_first_step: bool = False) -> None:
        """Find the layout again if there is anything new. `topology` is the mesh that the job has given."""
        if self._is_stale or is_first_step or rank != self._given[0] or topology is not self._given[1]:
            self._is_stale, self._given = False, (rank, topology)
            with _guard:
                search = _Search(rank, topology)
                search.run(list(self._models.values()), self._schedule() if self._schedule else None)
                self.layout, self.labels = search.layout(), search.labels
                self.fsdp_is_alone = search.fsdp_is_alone

    def label(self, group: Any) -> str:
        """Return the label of a process group, or of torch's name for one. It is empty for a fake or unknown one."""
        name = group if type(group) is str else distributed_api.group_name(group)
        if (label := self.labels.get(name)) is None:
            found = (each for each, its_name in distributed_api.real_groups().items() if its_name == name)
            label = self.labels[name] = next(map(distributed_api.group_label, found), "")
        return label


class _Search:
    def __init__(self, rank: int, topology: Topology | None) -> None:
        self.labels: dict[str, str] = {}
        self._fsdp_sizes: set[int] = set()
        self._rank = rank
        self._groups = distributed_api.real_groups()
        self._members: dict[str, list[int]] = {}  # by label
        self._dimensions = topology.ranks_along(rank) if topology else {}
        self._sharing = {frozenset(ranks) for name, ranks in self._dimensions.items() if _SHARES_BATCH.fullmatch(name)}
        self._pipeline: dict[str, int] = {}

    @property
    def fsdp_is_alone(self) -> bool:
        return bool(self._groups) and self._fsdp_sizes == {1}

    def run(self, models: list[nn.Module], schedule: Any) -> None:
        if schedule is not None:
            self._add_schedule(schedule)
        modules = [module for model in models for module in model.modules()]
        for module in modules:
            if isinstance(module, nn.parallel.DistributedDataParallel):
                self._add(module.process_group, DATA_PARALLEL)
            for mesh in layout_api.fsdp_meshes(module):
                self._fsdp_sizes.add(mesh.size())
                labels = [DATA_PARALLEL] if mesh.ndim == 1 else ["dp_replicate", "dp_shard"]
                for index, label in zip(range(mesh.ndim), labels, strict=False):
                    name = _name_of(mesh, index) or label
                    self._add(mesh.get_group(index), name, shares_batch=name == "cp", label=label)
        for mesh, index, has_split_layer in _sharded_dimensions(modules):
            name = _name_of(mesh, index)
            is_tensor = bool(_SHARES_BATCH.fullmatch(name)) or (has_split_layer and not _SPLITS_BATCH.search(name))
            self._add(mesh.get_group(index), name or (TENSOR if is_tensor else EXPERT), shares_batch=is_tensor)
        for group, name in self._groups.items():
            label = distributed_api.group_label(group)
            if _SHARES_BATCH.fullmatch(label):  # no parameter shows context parallelism, or a pipeline by hand
                self._add(group, label, shares_batch=True)
            self._members.setdefault(self.labels.setdefault(name, label), dist.get_process_group_ranks(group))

    def _add_schedule(self, schedule: Any) -> None:
        stages = layout_api.stages_of(schedule)
        if self._add(stages[0].group or dist.group.WORLD, PIPELINE, shares_batch=True):
            self._pipeline = {
                "stage": min(stage.stage_index for stage in stages),
                "stages": stages[0].group_size,
                "stages_per_rank": len(stages),
                "microbatches": layout_api.microbatches_of(schedule),
            }

    def _add(self, group: Any, name: str, shares_batch: bool = False, label: str = "") -> bool:
        """Add a dimension, unless its group is fake, has one rank or is known. Returns whether it is new."""
        if group not in self._groups or self._groups[group] in self.labels:
            return False
        self.labels[self._groups[group]] = label or name
        ranks = dist.get_process_group_ranks(group)
        if ranks not in self._dimensions.values():
            self._dimensions.setdefault(name, ranks)
        if shares_batch:
            self._sharing.add(frozenset(ranks))
        return True

    def layout(self) -> Layout:
        rank, dimensions = self._rank, self._dimensions
        sharing = [ranks for ranks in self._sharing if not any(ranks < other for other in self._sharing)]
        pipeline = self._pipeline
        if not pipeline and (ranks := dimensions.get(PIPELINE)):
            pipeline = {"stage": ranks.index(rank), "stages": len(ranks)}
        members = {label: format_ranks(ranks) for label, ranks in list(self._members.items())[:_MAX_GROUPS]}
        return Layout(
            mesh={name: len(ranks) for name, ranks in dimensions.items()},
            coordinates={name: ranks.index(rank) for name, ranks in dimensions.items()},
            ranks_per_batch=math.prod(map(len, sharing)),
            replica=rank - sum(rank - min(ranks) for ranks in sharing) if sharing else None,
            groups={label: text for label, text in members.items() if len(text) <= _MAX_RANKS_TEXT},
            **pipeline,  # type: ignore[arg-type]
        )


def _name_of(mesh: Any, index: int) -> str:
    return str(mesh.mesh_dim_names[index]) if mesh.mesh_dim_names else ""


def _sharded_dimensions(modules: list[nn.Module]) -> Iterator[tuple[Any, int, bool]]:
    """Yield each mesh dimension that parameters are sharded on, and whether it splits a layer's weight matrix.

    Stacked experts have three dimensions, and the ranks that share an embedding table may each have their own batch.
    """
    found: dict[tuple[Any, int], bool] = {}
    for module in modules:
        for parameter in filter(layout_api.is_dtensor, module.parameters(recurse=False)):
            dtensor: Any = parameter
            is_layer = dtensor.ndim == 2 and not isinstance(module, nn.Embedding | nn.EmbeddingBag)
            for index, placement in enumerate(dtensor.placements):
                if not placement.is_replicate():
                    dimension = dtensor.device_mesh, index
                    found[dimension] = found.get(dimension, False) or is_layer
    for (mesh, index), has_split_layer in found.items():
        yield mesh, index, has_split_layer
