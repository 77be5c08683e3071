"""Reading and writing by an index. Its padding points to padding, so what it moves does no harm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tdgraph.static.errors import no_rule
from tdgraph.static.graph import Node, Value, varies
from tdgraph.static.padder import Padder, extended, rule


def _size(x: Value, dim: int) -> Any:
    return x.shape[dim] if x.shape else 1


@rule("index_select")
def index_select(pad: Padder, node: Node) -> Tensor:
    return pad.run(node, index=pad.index(node["index"], _size(node["self"], node["dim"])))


def _covering(pad: Padder, tensor: Tensor, x: Value, index: Value, skipped: int | None) -> Tensor:
    """`gather` and `scatter` need `x` to be at least as large as the index, but for the dimension `skipped`."""
    for dim, size in enumerate(index.shape if x.shape else ()):
        if skipped is None or dim != skipped % len(x.shape):
            pad.require(size <= x.shape[dim])
            if (lacking := pad.capacity(size) - tensor.shape[dim]) > 0:
                tensor = extended(tensor, dim, lacking)
    return tensor


@rule("gather")
def gather(pad: Padder, node: Node) -> Tensor:
    x, dim, index = node["self"], node["dim"], node["index"]
    return pad.run(node, self=_covering(pad, pad[x], x, index, dim), index=pad.index(index, _size(x, dim)))


@rule("index")
def index(pad: Padder, node: Node) -> Tensor:
    pairs = zip(node["indices"], node["self"].shape)
    return pad.run(node, indices=[index and pad.index(index, size, wraps=True) for index, size in pairs])


@rule("embedding")
def embedding(pad: Padder, node: Node) -> Tensor:
    if node["sparse"]:
        raise no_rule("an embedding with sparse=True")
    return pad.run(node, indices=pad.index(node["indices"], node["weight"].shape[0]))


@rule("embedding_dense_backward")
def embedding_backward(pad: Padder, node: Node) -> Tensor:
    """As a scatter, since CUDA's own kernel waits for the host when there are many indices."""
    grad, index, size = node["grad_output"], node["indices"], node["num_weights"]
    if node["scale_grad_by_freq"]:
        raise no_rule("an embedding with scale_grad_by_freq=True")
    places, values = pad.index(index, size).reshape(-1), pad.filled(grad, 0).reshape(-1, pad[grad].shape[-1])
    wide = torch.promote_types(values.dtype, torch.float32)
    total = values.new_zeros(pad.shape(node.out.shape), dtype=wide).index_add(0, places, values.to(wide))
    if node["padding_idx"] >= 0:
        total = total.masked_fill((pad.positions(size) == node["padding_idx"])[:, None], 0)
    return total


def _targets(pad: Padder, x: Value, indices: Sequence[tuple[int, Value]], wraps: bool) -> tuple[Tensor, list[Tensor]]:
    """`x` and safe indices into it. Where `x` has no padding for an index to write to, it gets a spare row."""
    tensor, safe = pad[x], []
    for dim, index in indices:
        if index.padded_dims and not pad.has_spare_row(_size(x, dim)):
            if not x.shape:
                raise no_rule("an indexed write to a tensor without dimensions")
            tensor = extended(tensor, dim, 1)
        safe.append(pad.index(index, _size(x, dim), tensor.shape[dim] if x.shape else 1, wraps))
    return tensor, safe


@rule("scatter scatter_add scatter_reduce")
def scatter(pad: Padder, node: Node) -> Tensor:
    x, dim, index = node["self"], node["dim"], node["index"]
    target, (safe,) = _targets(pad, x, [(dim, index)], wraps=False)
    target = _covering(pad, target, x, index, dim)
    if "src" in node.args:
        return pad.run(node, self=target, index=safe, src=_covering(pad, pad[node["src"]], node["src"], index, None))
    if varies(node["value"]) and "reduce" not in node.args:
        return target.scatter(dim, safe, pad.count(node["value"]).to(x.dtype).expand(safe.shape))
    return pad.run(node, self=target, index=safe)


@rule("index_add index_copy index_reduce")
def index_add(pad: Padder, node: Node) -> Tensor:
    x, dim, index, source = node["self"], node["dim"], node["index"], node["source"]
    target, (safe,) = _targets(pad, x, [(dim, index)], wraps=False)
    shape = [*x.shape]
    if shape:
        shape[dim] = index.shape[0] if index.shape else 1
    for size, wanted in zip(source.shape, shape):
        pad.require_equal(size, wanted)
    return pad.run(node, self=target, index=safe, source=pad.fit(pad[source], shape))


@rule("index_fill")
def index_fill(pad: Padder, node: Node) -> Tensor:
    target, (safe,) = _targets(pad, node["self"], [(node["dim"], node["index"])], wraps=True)
    if not (isinstance(value := node["value"], Value) or varies(value)):
        return pad.run(node, self=target, index=safe)
    value = pad[value] if isinstance(value, Value) else pad.count(value)  # `index_fill` would read it on the host
    indices = [None] * (node["dim"] % target.dim()) + [safe]
    return torch.ops.aten.index_put(target, indices, value.to(target.dtype))


@rule("index_put")
def index_put(pad: Padder, node: Node) -> Tensor:
    given = [(dim, index) for dim, index in enumerate(node["indices"]) if index is not None]
    target, safe = _targets(pad, node["self"], given, wraps=True)
    values = pad[node["values"]]
    if node["accumulate"]:  # CUDA's `index_put` would check the indices on the host
        return _accumulate(target, [dim for dim, _ in given], safe, values)
    found = iter(safe)
    return pad.run(node, self=target, indices=[index and next(found) for index in node["indices"]], values=values)


def _accumulate(target: Tensor, dims: list[int], indices: list[Tensor], values: Tensor) -> Tensor:
    """`index_put` with `accumulate`, as one `index_add` over the indexed dimensions."""
    places = indices[0]
    for dim, index in zip(dims[1:], indices[1:]):
        places = places * target.shape[dim] + index
    at = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0  # where indexing puts the index's dimensions
    together = list(range(at, at + len(dims)))
    moved = target.movedim(dims, together)
    before, after = moved.shape[:at], moved.shape[at + len(dims) :]
    while values.dim() > len(before) + places.dim() + len(after):
        values = values.squeeze(0)
    values = values.expand(*before, *places.shape, *after).reshape(*before, places.numel(), *after)
    total = moved.flatten(at, together[-1]).index_add(at, places.reshape(-1), values.to(target.dtype))
    return total.view(moved.shape).movedim(together, dims)
