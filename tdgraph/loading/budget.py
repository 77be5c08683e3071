"""`BudgetSampler`: batches that are as full as limits on their size allow."""

from __future__ import annotations

import operator
import warnings
import zlib
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
from torch.utils.data import IterableDataset, Sampler

from tdgraph import kernels
from tdgraph.integrations import torchdata
from tdgraph.loading.collater import Collater, leaves
from tdgraph.loading.fetch import Fetcher
from tdgraph.loading.packed_batch import PackedBatch
from tdgraph.loading.sources import Fingerprint, NotPacked, Resolver, fingerprint_of
from tdgraph.loading.transformed import Untransformed
from tdgraph.packed.model import Packed
from tdgraph.pyg.read_graphs import as_graph

WINDOW = 48  # how far ahead a shuffled batch looks for graphs that fill its gap
TRIES = 8  # shuffles in which an epoch may fit its steps, before it reuses one that is known to
PIECE = 512  # graphs that are transformed at once, to learn their sizes
UNLIMITED = 1 << 60


class BudgetSampler(Sampler[list[int]]):
    """A `batch_sampler` that fills each batch up to limits on its nodes, edges and graphs. Give at least one.

    Each graph appears once per epoch. Every epoch and every rank has `len(sampler)` batches. The sizes of the
    graphs are read here, and again when the data set changes. A transform that varies them may overrun the limits.

    Args:
        dataset: the loader's data set.
        max_nodes: the most nodes in a batch. In heterogeneous graphs, all types count together.
        max_edges: the most edges in a batch, of all types together.
        max_graphs: the most graphs in a batch.
        shuffle: draw other batches for each epoch.
        seed: with the epoch, it decides the shuffle. All ranks must give the same.
        num_replicas: the number of ranks; that of torch.distributed by default.
        rank: this process's rank; that of torch.distributed by default.
        skip_too_big: leave out graphs that alone exceed a limit, with one warning, instead of raising.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from tdgraph import BudgetSampler, DataLoader
        >>> dataset = [Data(x=torch.ones(n, 1)) for n in (2, 3, 4, 1)]
        >>> loader = DataLoader(dataset, batch_sampler=BudgetSampler(dataset, max_nodes=5))
        >>> [batch.num_nodes for batch in loader]
        [5, 5]
    """

    _dataset: Any = None  # a pickle has only its sizes
    _loader_dataset: Any = None  # the data set of the loader, which may be another of as many graphs
    _count: int | None = None  # of graphs, with those that are too big
    _unskipped: np.ndarray | None = None  # the sizes of them all, if some are too big
    _sizes: np.ndarray
    _fingerprint: Fingerprint | None = None  # of the data set, when its sizes were read
    _settings: Any = None
    _checksum: int | None = None
    _batch_counts: tuple[int, int] | None
    _first: Any  # the packing of epoch 0, from counting the batches
    _latest: tuple[Any, np.ndarray, np.ndarray] | None
    _overrun = False

    def __init__(
        self,
        dataset: Any,
        max_nodes: int | None = None,
        max_edges: int | None = None,
        max_graphs: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        skip_too_big: bool = False,
    ) -> None:
        self.max_nodes, self.max_edges, self.max_graphs = max_nodes, max_edges, max_graphs
        self.shuffle, self.seed, self.epoch = bool(shuffle), operator.index(seed), 0
        self._replicas, self._rank = num_replicas, rank
        if num_replicas is not None and (num_replicas < 1 or not 0 <= (rank or 0) < num_replicas):
            raise ValueError(f"rank={rank} does not lie among num_replicas={num_replicas}")
        if isinstance(dataset, IterableDataset):
            raise TypeError("A BudgetSampler needs a data set that can be indexed, not an IterableDataset")
        self._dataset, self._resolver, self._skip = dataset, Resolver(), skip_too_big
        self._epoch_was_set = self._used = False  # set_epoch was called; a loader has run this epoch
        self._refresh()

    def __getstate__(self) -> dict[str, Any]:
        self._refresh()
        return {**self.__dict__, "_fingerprint": None, "_dataset": None, "_loader_dataset": None}

    def _is_detached(self) -> bool:
        """Whether the data set is gone, or no longer stands for the loader's. The sizes that were read then hold."""
        if self._dataset is None:
            return True
        if self._count in (None, count := len(self._dataset)):
            return False
        return len(self._loader_dataset) == self._count if isinstance(self._loader_dataset, Sized) else count == 0

    def _refresh(self) -> None:
        """Forget what was planned, if the sizes of the graphs or the settings have changed since."""
        limits = {"max_nodes": self.max_nodes, "max_edges": self.max_edges, "max_graphs": self.max_graphs}
        if all(limit is None for limit in limits.values()):
            raise ValueError("Give at least one of max_nodes, max_edges and max_graphs")
        for name, limit in limits.items():
            if limit is not None and not (hasattr(limit, "__index__") and limit >= 1):
                raise ValueError(f"{name} must be a whole number of at least 1, not {limit!r}")
        fingerprint = None if self._is_detached() else fingerprint_of(self._dataset, self._resolver)
        settings = limits, self.shuffle, self.seed
        if fingerprint == self._fingerprint and settings == self._settings:
            return
        if fingerprint is None:
            sizes = self._sizes.astype(np.int64) if self._unskipped is None else self._unskipped
        else:
            sizes = _read_sizes(self._dataset, self._resolver)
        checksum = zlib.crc32(sizes.reshape(-1).data)
        if (checksum, settings) != (self._checksum, self._settings):
            self._settings = None
            self._limits = tuple(
                UNLIMITED if limit is None else min(int(limit), UNLIMITED) for limit in limits.values()
            )
            self._sizes, self._kept = self._drop_too_big(sizes, self._skip)
            self._count, self._unskipped = len(sizes), None if self._kept is None else sizes
            self._batch_counts = self._first = self._latest = None
        self._fingerprint, self._settings, self._checksum = fingerprint, settings, checksum

    def _drop_too_big(self, sizes: np.ndarray, skip: bool) -> tuple[np.ndarray, np.ndarray | None]:
        over = (sizes[:, 0] > self._limits[0]) | (sizes[:, 1] > self._limits[1])
        kept = None
        for at, what in enumerate(("nodes", "edges")):
            if self._limits[at] < UNLIMITED and len(sizes) and not sizes[:, at].any():
                source = ("x, pos or num_nodes", "edge_index")[at]
                raise ValueError(f"max_{what} would limit nothing: no graph has {what}, which are counted by {source}")
        if over.any():
            graph = int(over.argmax())
            at = int(sizes[graph, 0] <= self._limits[0])
            what = ("nodes", "edges")[at]
            fault = f"graph {graph} has {sizes[graph, at]} {what}, more than max_{what}={self._limits[at]}"
            if not skip:
                raise ValueError(f"{fault}. Raise the limit, or pass skip_too_big=True.")
            warnings.warn(f"Skipping {over.sum()} of {len(sizes)} graphs as too big. The first: {fault}.", stacklevel=4)
            kept = np.flatnonzero(~over)
            sizes = sizes[kept]
        small = not len(sizes) or sizes.max() <= np.iinfo(np.int32).max  # half the memory to shuffle
        return sizes.astype(np.int32 if small else np.int64), kept

    @property
    def num_replicas(self) -> int:
        """The number of ranks that share the batches."""
        if self._replicas is not None:
            return self._replicas
        return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1

    @property
    def rank(self) -> int:
        """The rank whose batches this sampler yields."""
        rank, replicas = self._rank, self.num_replicas
        if rank is None and replicas > 1 and not distributed.is_initialized():
            raise ValueError(f"num_replicas={replicas} needs a rank, since torch.distributed is not initialised")
        rank = rank if rank is not None else distributed.get_rank() if replicas > 1 else 0
        if not 0 <= rank < replicas:
            raise ValueError(f"rank={rank} does not lie among num_replicas={replicas}")
        return rank

    @property
    def sampler(self) -> BudgetSampler:
        """The sampler itself. Lightning calls `set_epoch` on a batch sampler's `sampler`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Select that epoch's batches. Until it is called, tdgraph's `DataLoader` moves to the next epoch by itself."""
        self.epoch, self._epoch_was_set = operator.index(epoch), True

    def _fill(self, epoch: int, attempt: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """An order of the graphs, their sizes in that order, and the offsets of full batches."""
        packing, count = kernels.on_host("packing"), len(self._sizes)
        if self.shuffle:
            entropy = np.random.SeedSequence([self.seed % 2**64, epoch % 2**64, attempt]).generate_state(1)
            order = torch.randperm(
                count, generator=torch.Generator().manual_seed(int(entropy[0])), device="cpu"
            ).numpy()
        else:
            order = np.arange(count, dtype=np.int64)
        sizes = packing.arrange(self._sizes, order)
        return order, sizes, packing.fill(sizes, order, self._limits, WINDOW * self.shuffle)

    def _steps(self) -> int:
        """The number of batches of all ranks. Schedulers and trainers read it once, so no epoch may differ."""
        self._refresh()
        count, replicas = len(self._sizes), self.num_replicas
        if self._batch_counts is None:
            trials = min(max(500_000 // max(count, 1), 1), 12) if self.shuffle else 1
            needed = []
            for epoch in range(trials):
                first = self._fill(epoch, 0)
                needed.append(len(first[2]) - 1)
            self._first = first if trials == 1 else None
            # With a margin that costs no fill worth the name, another shuffle nearly always fits.
            self._batch_counts = needed[0], min(max(needed) + (needed[0] // 500 if self.shuffle else 0), count)
        least, steps = (-(-batches // replicas) * replicas for batches in self._batch_counts)
        if least > count:
            raise ValueError(
                f"{count} graphs in at least {self._batch_counts[0]} batches cannot give each of {replicas} ranks as "
                f"many batches, unless one is dropped or repeated. Use fewer ranks or larger limits."
            )
        return min(steps, count // replicas * replicas)

    def _plan(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        steps, epoch = self._steps(), epoch * self.shuffle
        if self._latest is not None and self._latest[0] == (epoch, steps, self.num_replicas):
            return self._latest[1:]
        first, self._first = self._first if epoch == 0 else None, None
        for trial in (*((epoch, attempt) for attempt in range(TRIES)), (0, 0)):
            order, sizes, cuts = first or self._fill(*trial)
            if len(cuts) - 1 <= steps:
                break
        if len(cuts) - 1 < steps or self.num_replicas > 1:
            # The load is measured by the limit that the whole data set uses most of.
            totals = (int(sizes[:, 0].sum()), int(sizes[:, 1].sum()), len(sizes))
            weights = np.eye(3)[np.argmax([total / limit for total, limit in zip(totals, self._limits)])]
            cuts = kernels.on_host("packing").even_out(sizes, self._limits, steps, weights)
        self._latest = (epoch, steps, self.num_replicas), order if self._kept is None else self._kept[order], cuts
        return self._latest[1:]

    def __len__(self) -> int:
        return self._steps() // self.num_replicas

    def __iter__(self) -> Iterator[list[int]]:
        return _BudgetIterator(self, self.rank, self.num_replicas, torchdata.resumed_position())

    def _batches_of_all_ranks(self) -> Iterator[list[int]]:
        """Those of rank 0, rank 1 and so on, in turn."""
        return _BudgetIterator(self, 0, 1).batches

    def _with_replicas(self, count: int) -> BudgetSampler:
        """Itself, or a copy that plans for `count` ranks."""
        if count == self.num_replicas:
            return self
        sampler = object.__new__(type(self))  # `copy.copy` would leave out the data set, as a pickle does
        vars(sampler).update(vars(self), _replicas=count)
        return sampler


class _BudgetIterator(Iterator[list[int]]):
    """Every `step`th batch of an epoch, from `first`. A stateful loader saves and loads its position."""

    def __init__(self, sampler: BudgetSampler, first: int, step: int, taken: int = 0) -> None:
        self.sampler, self.first, self.step = sampler, first, step
        self.load_state_dict({"epoch": sampler.epoch, "taken": taken})

    def __iter__(self) -> Iterator[list[int]]:
        return self.batches

    def __next__(self) -> list[int]:
        return next(self.batches)

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "taken": self.total - operator.length_hint(self.left)}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """The sampler keeps its own epoch: after a state from the end of one, the user has already set the next."""
        order, cuts = self.sampler._plan(state["epoch"])
        places = range(self.first, len(cuts) - 1, self.step)
        self.epoch, self.total, self.left = state["epoch"], len(places), iter(places[state["taken"] :])
        self.batches = (order[cuts[at] : cuts[at + 1]].tolist() for at in self.left)


def set_dataset(sampler: Any, dataset: Any) -> None:
    """A loader tells its batch sampler which data set the batches are for."""
    if isinstance(sampler, BudgetSampler):
        sampler._loader_dataset = dataset


def sizes_checksum(sampler: BudgetSampler) -> int | None:
    sampler._refresh()
    return sampler._checksum


def check_batch(sampler: BudgetSampler, fetched: Any) -> None:
    """Warn once of a batch over the limits. An edit within a graph of a list, or a transform, leaves no other sign."""
    sets = [
        set_total
        for part in leaves(fetched)
        if isinstance(part, (PackedBatch, Untransformed))
        for set_total in part.totals.items()
    ]
    for level, limit in zip(("node", "edge"), sampler._limits):
        total = sum(rows for key, rows in sets if key[0] == level)
        if total > limit and not sampler._overrun:
            sampler._overrun = True
            warnings.warn(
                f"A batch has {total} {level}s, more than max_{level}s={limit}: its graphs have grown since the "
                f"BudgetSampler read their sizes. Make a new one, or leave room for what a transform adds.",
                stacklevel=3,
            )


def advance_epoch(sampler: BudgetSampler) -> None:
    """A loader calls this as it starts a whole epoch."""
    if sampler._used and not sampler._epoch_was_set:
        sampler.epoch += 1
    sampler._used = False


def mark_epoch_used(sampler: BudgetSampler, delivered: int) -> None:
    """And this after each batch. One rank's look at a first batch must not put it an epoch ahead of the others."""
    if not sampler._used:
        sampler._used = delivered > 1 or sampler.num_replicas == 1 or len(sampler) == 1


def _read_sizes(dataset: Any, resolver: Resolver) -> np.ndarray:
    """[graphs, 2]: the nodes and the edges of each."""
    try:
        source = resolver(dataset)
    except NotPacked:
        return np.array([_sample_size(dataset[at], at) for at in range(len(dataset))], np.int64).reshape(-1, 2)
    if not source.chains:
        sizes = _sizes_of(source.parts)
        return sizes if source.numbers is None else sizes[source.numbers]
    fetcher, items = Fetcher(dataset, Collater((), (), False, None, None), resolver), range(len(dataset))
    pieces = (fetcher.fetch(items[start : start + PIECE]) for start in items[::PIECE])
    return np.concatenate([_sizes_of([]), *(_sizes_of([piece.packed]) for piece in pieces)])


def _sizes_of(parts: list[Packed]) -> np.ndarray:
    sizes, start = np.zeros((sum(map(len, parts)), 2), np.int64), 0
    for part in parts:
        for key in part.segments:
            if key[0] in ("node", "edge"):
                sizes[start : start + len(part), int(key[0] == "edge")] += part.lengths(key)
        start += len(part)
    return sizes


def _sample_size(sample: Any, number: int) -> tuple[int, int]:
    """The size of a graph, or of all those in a tuple or a dict."""
    graphs = [value for value in leaves(sample) if hasattr(value, "num_edges")] or [as_graph(sample, number)]
    return sum(graph.num_nodes or 0 for graph in graphs), sum(graph.num_edges for graph in graphs)
