"""Message passing and attention within graphs, forward and backward, beside PyG's way."""

import copy
import functools

import torch
import torch.nn.functional as F
from torch_geometric import nn as pyg
from torch_geometric import utils

from benchmarks.data import molecules
from benchmarks.pooling import mean
from benchmarks.timing import Table, times
from tdgraph import nn, ops

WIDTH, HEADS = 64, 4


def with_hubs(count, nodes):
    """Graphs of skewed sizes, as in REDDIT-BINARY. Half of a graph's edges begin or end at its first node."""
    batch = molecules(count, nodes, 1.0).to_pyg()
    index = batch.edge_index.clone()
    first = batch.ptr[batch.batch[index[0]]]
    index[0, ::4], index[1, 1::4] = first[::4], first[1::4]
    batch.edge_index = index
    return batch


def batches(settings):
    return {
        "small": molecules(settings.pick(128, 4)).to_pyg(),
        "large": molecules(settings.pick(16_384, 8)).to_pyg(),
        "hubs": with_hubs(*settings.pick((64, 430), (4, 30))),
    }


def operations(batch):
    """For each, the shapes of its inputs, then PyG's function and tdgraph's. Both take `edge_index` first."""
    nodes, edges, longest = batch.num_nodes, batch.num_edges, int(batch.ptr.diff().max())
    rows, ptr, owners, count = (nodes, WIDTH), batch.ptr, batch.batch, batch.num_graphs
    places = torch.arange(nodes, device=ptr.device) - ptr[owners] + owners * longest

    def aggregation(reduce):
        def scattered(index, x, weight=None):
            messages = x.index_select(0, index[0])
            return utils.scatter(messages if weight is None else messages * weight[:, None], index[1], 0, nodes, reduce)

        return scattered, lambda index, x, weight=None: ops.aggregate(x, index, reduce, weight)

    def layer(conv):
        both = conv.to(ptr.device), nn.fuse(copy.deepcopy(conv))
        return [lambda index, x, *rest, own=own: own(x, index, *rest) for own in both]

    def padded(index, *parts):
        """The sizes and the real rows come for free, so that nothing waits for the device."""
        dense = [utils.to_dense_batch(each, owners, max_num_nodes=longest, batch_size=count) for each in parts]
        out = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each, _ in dense), dense[0][1][:, None, None])
        return out.transpose(1, 2).flatten(0, 1).index_select(0, places)

    return {
        "sum": ([rows], *aggregation("sum")),
        "weighted sum": ([rows, (edges,)], *aggregation("sum")),
        "max": ([rows], *aggregation("max")),
        "GINE's sum": ([rows, (edges, WIDTH)], *layer(pyg.GINEConv(torch.nn.Identity()))),
        "GAT": ([rows], *layer(pyg.GATConv(WIDTH, WIDTH // HEADS, HEADS))),
        "segment_attention": (
            [(nodes, HEADS, WIDTH // HEADS)] * 3,
            padded,
            lambda index, *parts: ops.segment_attention(*parts, ptr),
        ),
    }


def measure(name, shapes, theirs, ours, index, settings):
    """µs for each contender. A GPU sorts each `edge_index` once, which only "new edges" pays for at every call."""
    inputs = [torch.randn(shape, device=index.device, requires_grad=True) for shape in shapes]
    upstream = torch.randn_like(inputs[0])

    def call(way, is_new=False):
        result = way(index.clone() if is_new else index, *inputs)
        return result.detach(), *torch.autograd.grad(result, inputs, upstream)

    calls = {
        "PyG": functools.partial(call, theirs),
        "tdgraph": functools.partial(call, ours),
        "tdgraph, new edges": functools.partial(call, ours, is_new=True),
    }
    expected, *others = (each() for each in calls.values())
    for results in others:
        for got, right in zip(results, expected, strict=True):
            assert (got - right).norm() <= 1e-3 * right.norm(), name
    return {kind: 1e6 * each for kind, each in settings.compare(calls, rounds=7, warm=True).items()}


def against_pyg(datasets, settings, device):
    table = Table(f"Message passing at a width of {WIDTH}, forward and backward (µs)")
    for label, batch in batches(settings).items():
        batch, gains = batch.to(device), []
        for name, operation in operations(batch).items():
            us = measure(name, *operation, batch.edge_index, settings)
            gains.append(us["PyG"] / us["tdgraph"])
            table.add({"batch": f"{label}, {batch.num_graphs:,}", "operation": name, **us, "gain": times(gains[-1])})
        table.gains[label] = mean(gains)
    table.note = (
        'The layers of a model share the sorting of a batch\'s edges. "new edges" includes it, and the gain does not. '
        "The aim is 2× on the large batch, and 1× on the small one."
    )
    return table
