"""Positional encodings."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch_geometric import transforms as pyg
from torch_geometric.data import Data
from torch_geometric.utils import is_undirected

from tdgraph.kernels.statistics import accumulator
from tdgraph.ops.random_walk import return_probabilities
from tdgraph.ops.segments import ranges, upload
from tdgraph.packed.keys import EDGE, NODE
from tdgraph.packed.model import Packed
from tdgraph.packed.unchecked import take_rows
from tdgraph.transforms.base import Replacement
from tdgraph.transforms.errors import BadGraph, NoBatchedForm
from tdgraph.transforms.fields import EDGE_INDEX, EDGE_WEIGHT, X, edges, optional, with_columns, with_field

DENSE_NODES = 1024  # a larger graph goes to SciPy's sparse solver
DENSE_ELEMENTS = 1 << 22  # of the matrices that are decomposed at once


def _with_encoding(packed: Packed, values: Tensor, name: str | None) -> Packed:
    return with_columns(packed, X, values) if name is None else with_field(packed, (None, name), values, NODE)


def _weights(packed: Packed) -> Tensor | None:
    weight = optional(packed, EDGE_WEIGHT, EDGE)
    if weight is not None and weight.dim() != 1:
        raise NoBatchedForm("'edge_weight' must be a vector")
    return weight


class AddRandomWalkPE(Replacement, pyg.AddRandomWalkPE):
    """Gives each node the probabilities that a random walk from it is back after 1 to `walk_length` steps.

    A step takes an edge by its share of the `edge_weight` that leaves the node. A walk that cannot leave a node ends.
    """

    def _apply(self, packed: Packed) -> Packed:
        index, given, nodes = edges(packed), _weights(packed), packed.segments[NODE]
        if given is None:
            chance = index[0].bincount(minlength=nodes.total).float().reciprocal_().index_select(0, index[0])
        else:
            weight = given.to(accumulator(given.dtype))
            degree = weight.new_zeros(nodes.total).index_add_(0, index[0], weight).index_select(0, index[0])
            if not (is_valid := (weight >= 0) & degree.isfinite()).all():
                raise BadGraph(
                    "'edge_weight' of {graph} is negative or not finite, so it gives a walk no probabilities. "
                    "Add the encoding before you set that field, or give the field another name.",
                    int(packed.segments[EDGE].index[~is_valid][0]),
                )
            chance = (weight / degree.masked_fill(degree == 0, 1)).float()
        values = return_probabilities(index, chance, nodes, max(self.walk_length, 1))
        return _with_encoding(packed, values, self.attr_name)


class AddLaplacianEigenvectorPE(Replacement, pyg.AddLaplacianEigenvectorPE):
    """Gives the nodes `k` eigenvectors of the normalized Laplacian, with random signs. Too few are padded with 0."""

    def _apply(self, packed: Packed) -> Packed:
        if packed.device.type == "mps":
            raise NoBatchedForm("MPS has no float64")
        (row, col), given, nodes = edges(packed), _weights(packed), packed.segments[NODE]
        weight = (row != col).double() * (1 if given is None else given.detach())
        scale = weight.new_zeros(nodes.total).index_add_(0, row, weight).pow(-0.5)
        scale = scale.masked_fill(scale == torch.inf, 0)
        weight = weight * (scale[row] * scale[col])
        if not (finite := weight.isfinite()).all():
            graph = int(packed.segments[EDGE].index[~finite][0])
            raise BadGraph("'edge_weight' of {graph} gives a node a degree that is negative or not finite", graph)
        dtype = given.dtype if given is not None and given.is_floating_point() else torch.get_default_dtype()
        values, sizes = weight.new_zeros(nodes.total, self.k, dtype=dtype), packed.lengths(NODE)
        by_size = sizes.argsort(kind="stable")
        for graphs in np.split(by_size, np.flatnonzero(np.diff(sizes[by_size])) + 1):
            size = int(sizes[graphs[0]])
            is_dense = size <= max(DENSE_NODES, 2 * self.k + 2)
            step = max(DENSE_ELEMENTS // max(size * size, 1), 1) if is_dense else 1
            for start in range(0, len(graphs) if size > 1 else 0, step):
                some = graphs[start : start + step]
                vectors = self._dense(packed, some, size, weight) if is_dense else self._sparse(packed, int(some[0]))
                rows = upload(ranges(packed.offsets(NODE)[some], sizes[some]), packed.device)
                values[rows, : vectors.shape[1]] = vectors.to(values)
        signs = torch.randint(2, (len(packed), self.k), device=packed.device) * 2 - 1
        return _with_encoding(packed, values * signs[nodes.index], self.attr_name)

    def _dense(self, packed: Packed, graphs: np.ndarray, size: int, weight: Tensor) -> Tensor:
        """[len(graphs) * size, at most k], for graphs of one size."""
        starts = packed.offsets(EDGE)[graphs]
        counts = packed.offsets(EDGE)[graphs + 1] - starts
        chosen, slots = (
            upload(array, packed.device) for array in (ranges(starts, counts), np.arange(len(graphs)).repeat(counts))
        )
        row, col = take_rows(packed.columns[EDGE_INDEX], 1, chosen).long()
        matrices = torch.eye(size, dtype=weight.dtype, device=packed.device).repeat(len(graphs), 1, 1)
        matrices.view(-1).index_add_(0, (slots * size + row) * size + col, weight[chosen], alpha=-1)
        vectors = torch.linalg.eigh(matrices)[1]
        if not self.is_undirected and (directed := (matrices - matrices.mT).abs().amax((1, 2)) > 1e-12).any():
            found, others = torch.linalg.eig(matrices[directed])
            vectors[directed] = others.real.take_along_dim(found.real.argsort(stable=True)[:, None], 2)
        return vectors[:, :, 1 : self.k + 1].flatten(0, 1)

    def _sparse(self, packed: Packed, graph: int) -> Tensor:
        edge_range, size = (
            slice(*packed.offsets(EDGE)[graph : graph + 2]),
            int(np.diff(packed.offsets(NODE)[graph : graph + 2])[0]),
        )
        data = Data(edge_index=packed.columns[EDGE_INDEX][:, edge_range].long().cpu(), num_nodes=size)
        if EDGE_WEIGHT in packed.columns:
            data.edge_weight = packed.columns[EDGE_WEIGHT][edge_range].detach().cpu()
        options = {"v0": torch.rand(size, device="cpu").numpy(), **self.kwargs}  # so that a seed repeats
        is_symmetric = self.is_undirected or is_undirected(data.edge_index, data.edge_weight, size)
        return pyg.AddLaplacianEigenvectorPE(self.k, "vectors", is_symmetric, **options)(data).vectors
