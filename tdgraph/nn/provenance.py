"""Where the padding of a tensor lies, worked out from the operation that made it.

`RULES` has an entry for each kind of ATen operation. The result of any other is *lost*: it comes from the padded
batch, but which of its rows are padding is not known, so a norm refuses it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdgraph.kernels.edges import EDGE


class Axis(NamedTuple):
    """Position `i` of dimension `dim` is real if `real[i // inner % len(real)]`, which outlasts a reshape."""

    dim: int
    real: Tensor
    inner: int = 1

    def mask(self, size: int) -> Tensor:
        """bool [size]"""
        if size == len(self.real):
            return self.real
        return self.real.repeat_interleave(self.inner).repeat(size // max(len(self.real) * self.inner, 1))


class Tag(NamedTuple):
    """What is known of a tensor that comes from the padded batch.

    Attributes:
        axes: its padded dimensions.
        targets: for an index, the mask of the set that it counts in, or one for each of its two rows. For a `ptr`,
            that of the graphs.
        lost: the operation after which its padding could not be followed.
    """

    axes: tuple[Axis, ...] = ()
    targets: tuple[Tensor, ...] = ()
    lost: str = ""

    def on(self, dims: Iterable[int]) -> tuple[Axis, ...]:
        chosen = set(dims)
        return tuple(axis for axis in self.axes if axis.dim in chosen)

    def moved(self, place: Callable[[int], int | None]) -> Tag:
        """With each axis at `place(dim)`, or dropped where that is None."""
        places = [(axis, place(axis.dim)) for axis in self.axes]
        return self._replace(axes=tuple(axis._replace(dim=dim) for axis, dim in places if dim is not None))

    def without(self, dim: int) -> Tag:
        return self.moved(lambda other: None if other == dim else other)

    def mask(self, dim: int, size: int) -> Tensor | None:
        """bool [size], if `dim` is padded."""
        masks = [axis.mask(size) for axis in self.on([dim])]
        return None if not masks else masks[0] if len(masks) == 1 else torch.stack(masks).all(0)


UNRELATED = Tag()
Tags = Callable[[Any], Tag]
Rule = Callable[..., Tag | None]  # (tags, result, *arguments) -> the result's tag, or None if it is lost


def _joined(tags: Sequence[Tag]) -> Tag:
    """For operands whose rows line up, so that one with known padding speaks for those that are lost."""
    axes = {(axis.dim, id(axis.real), axis.inner): axis for tag in tags for axis in tag.axes}
    is_known = any(tag.axes and not tag.lost for tag in tags)
    return Tag(tuple(axes.values()), (), "" if is_known else next((tag.lost for tag in tags if tag.lost), ""))


def _aligned(tags: Tags, out: Tensor, x: Tensor) -> Tag:
    shift = out.dim() - x.dim()
    return tags(x).moved(lambda dim: dim + shift if x.shape[dim] == out.shape[dim + shift] else None)


def pointwise(tags: Tags, out: Tensor, *args: Any) -> Tag:
    return _joined([_aligned(tags, out, x) for x in args if isinstance(x, Tensor) and x.dim() <= out.dim()])


def _same(tags: Tags, out: Tensor, x: Tensor, *_: Any) -> Tag:
    return _aligned(tags, out, x)


def _like(tags: Tags, out: Tensor, x: Tensor, *_: Any) -> Tag:
    return tags(x)._replace(targets=())


def _reshaped(tags: Tags, out: Tensor, x: Tensor, *_: Any) -> Tag | None:
    axes = []
    for axis in tags(x).axes:
        step = axis.inner * math.prod(x.shape[axis.dim + 1 :])  # of the flat position, from one row to the next
        for dim, size in enumerate(out.shape):
            stride = math.prod(out.shape[dim + 1 :])
            if out.numel() and not step % stride and not size * stride % (step * len(axis.real)):
                axes.append(Axis(dim, axis.real, step // stride))
                break
        else:
            return None
    return tags(x)._replace(axes=tuple(axes))


def _permuted(tags: Tags, out: Tensor, x: Tensor, dims: Sequence[int]) -> Tag:
    return tags(x).moved([dim % x.dim() for dim in dims].index)


def _transposed(tags: Tags, out: Tensor, x: Tensor, first: int = 0, second: int = -1) -> Tag:
    swap = {first % x.dim(): second % x.dim(), second % x.dim(): first % x.dim()}
    return tags(x).moved(lambda dim: swap.get(dim, dim))


def _selected(tags: Tags, out: Tensor, x: Tensor, dim: int, index: int) -> Tag:
    dim, tag = dim % x.dim(), tags(x)
    if len(tag.targets) > 1:
        tag = tag._replace(targets=(tag.targets[index],) if dim == 0 and x.shape[0] == 2 else ())
    return tag.without(dim).moved(lambda other: other - (other > dim))


def _with_rows(tag: Tag, dim: int, real: Tensor) -> Tag:
    return tag._replace(axes=(*tag.without(dim).axes, Axis(dim, real)))


def _sliced(tags: Tags, out: Tensor, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tag:
    real = tags(x).mask(dim % x.dim(), x.shape[dim])
    return tags(x) if real is None or out.shape == x.shape else _with_rows(tags(x), dim % x.dim(), real[start:end:step])


def _along(position: int, default: int | tuple[()] = -1) -> Rule:
    """For an operation that mixes only the values along the dimensions that its argument `position` names."""

    def rule(tags: Tags, out: Tensor, x: Tensor, *args: Any) -> Tag | None:
        named = args[position - 1] if len(args) >= position else default
        dims = [dim % x.dim() for dim in ([named] if isinstance(named, int) else named or range(x.dim()))]
        if tags(x).on(dims):
            return None
        tag = _like(tags, out, x)
        return tag if out.dim() == x.dim() else tag.moved(lambda dim: dim - sum(gone < dim for gone in dims))

    return rule


def _leading(tags: Tags, out: Tensor, x: Tensor, *_: Any) -> Tag | None:
    """For an operation on each row by itself."""
    is_by_row = all(axis.dim == 0 for axis in tags(x).axes) and out.shape[0] == x.shape[0]
    return _like(tags, out, x) if is_by_row else None


def _padded(tags: Tags, out: Tensor, x: Tensor, widths: Sequence[int], *_: Any) -> Tag | None:
    changed = [x.dim() - 1 - place // 2 for place, width in enumerate(widths) if width]
    return None if tags(x).on(changed) else _like(tags, out, x)


def _repeated(tags: Tags, out: Tensor, x: Tensor, *_: Any) -> Tag:
    return tags(x).moved(lambda dim: dim + out.dim() - x.dim())


def _concatenated(tags: Tags, out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Tag:
    dim, parts = dim % out.dim(), [part for part in parts if part.numel()]
    tag = _joined([tags(part).without(dim) for part in parts])
    masks = [mask for part in parts if (mask := tags(part).mask(dim, part.shape[dim])) is not None]
    if masks:
        tag = _with_rows(tag, dim, torch.cat(masks)) if len(masks) == len(parts) else tag._replace(lost="cat")
    return tag._replace(targets=_shared_targets(tags, parts))


def _stacked(tags: Tags, out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Tag:
    tag = _joined([tags(part) for part in parts]).moved(lambda other: other + (other >= dim % out.dim()))
    return tag._replace(targets=_shared_targets(tags, parts))


def _shared_targets(tags: Tags, parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
    kinds = {tuple(map(id, tags(part).targets)): tags(part).targets for part in parts}
    return next(iter(kinds.values())) if len(kinds) == 1 else ()


def _product(tags: Tags, out: Tensor, left: Tensor, right: Tensor, *_: Any) -> Tag | None:
    summed = left.dim() - 1, max(right.dim() - 2, 0)
    tag = _joined([tags(left).without(summed[0]), tags(right).without(summed[1])])
    return None if not tag.axes and (tags(left).axes or tags(right).axes) else tag


def _taken(tags: Tags, out: Tensor, x: Tensor, dim: int, index: Tensor) -> Tag | None:
    """`index` stands in place of dimension `dim` of `x`."""
    dim, given = dim % x.dim(), tags(index)
    rest = tags(x).without(dim).moved(lambda other: other + (out.dim() - x.dim()) * (other > dim))
    real = tags(x).mask(dim, x.shape[dim])
    if index.dtype is torch.bool:
        if index.dim() > 1:
            return None
        known = [mask for mask in (real, given.mask(0, len(index))) if mask is not None]
        if known:
            return _with_rows(rest, dim, torch.stack(known).all(0)[index])._replace(lost="")
        return rest._replace(lost=rest.lost or given.lost)
    if index.dim() == 0:
        return rest
    placed = given.moved(lambda other: other + dim)
    if real is not None and not (given.axes and given.targets):
        if index.dim() > 1 and not given.axes:
            return None
        if index.dim() == 1:
            placed = Tag((*placed.axes, Axis(dim, real[index])))
    return _joined([rest, placed])._replace(targets=rest.targets)


def _indexed(tags: Tags, out: Tensor, x: Tensor, indices: Sequence[Tensor | None]) -> Tag | None:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    return _taken(tags, out, x, *given[0]) if len(given) == 1 else None


def _gathered(tags: Tags, out: Tensor, x: Tensor, dim: int, index: Tensor, *_: Any) -> Tag | None:
    if tags(x).on([dim % x.dim()]) and not tags(index).on([dim % x.dim()]):
        return None
    return _joined([_aligned(tags, out, x).without(dim % x.dim()), tags(index)])


def _target(tag: Tag, size: int, end: int = 0) -> Tensor | None:
    """bool [size]: the mask of the set that an index counts in. PyG gives trailing empty graphs no row."""
    if not tag.targets:
        return None
    real = tag.targets[end % len(tag.targets)]
    return real if size == len(real) else torch.cat([real[:size], real.new_zeros(max(size - len(real), 0))])


def _scattered(tags: Tags, out: Tensor, x: Tensor, dim: int, index: Tensor, source: Any = None, *_: Any) -> Tag | None:
    dim = dim % x.dim()
    is_whole = isinstance(source, Tensor) and source.dim() == out.dim()
    tag = _joined([tags(x), _aligned(tags, out, source).without(dim) if is_whole else UNRELATED])
    if index.dim() == out.dim() and not tags(index).lost:  # as in `one_hot`
        tag = _joined([tag, _aligned(tags, out, index).without(dim)])
    if not tags(x).on([dim]):
        if len(tags(index).targets) == 1 and (real := _target(tags(index), out.shape[dim])) is not None:
            return _with_rows(tag, dim, real)._replace(lost="")
        if tags(source).on([dim]) or (tags(index) is not UNRELATED and not tag.axes):
            return None
    return tag


def _put(tags: Tags, out: Tensor, x: Tensor, *_: Any) -> Tag | None:
    return _like(tags, out, x) if tags(x).axes else None


def _messages(tags: Tags, out: Tensor, index: Tensor, end: int) -> Tag | None:
    real = tags(index).mask(1, index.shape[1]) if end == EDGE else _target(tags(index), len(out), end)
    return None if real is None else Tag((Axis(0, real),))


def _reduced(tags: Tags, out: Tensor, values: Tensor, ptr: Tensor, *_: Any) -> Tag | None:
    graphs = tags(ptr).targets
    if not graphs or not len(graphs[0]) == len(out) == len(ptr) - 1:
        return None
    return Tag((Axis(0, graphs[0]), *_aligned(tags, out, values).without(0).axes * (out.dim() == values.dim())))


def _broadcast(tags: Tags, out: Tensor, values: Tensor, ptr: Tensor, *_: Any) -> Tag | None:
    graphs = tags(ptr).targets
    if not graphs or len(graphs[0]) != len(ptr) - 1:
        return None
    return Tag((Axis(0, torch.arange(len(out), device=out.device) < ptr[graphs[0].sum()[None]]),))


_KINDS: list[tuple[str, Rule]] = [
    ("alias detach clone _to_copy expand lift_fresh _pin_memory", _same),
    ("copy fill zero masked_fill where floor_divide bernoulli normal uniform linalg_cross _prelu_kernel", pointwise),
    ("mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits", pointwise),
    ("empty_like zeros_like ones_like full_like rand_like randn_like native_dropout bucketize", _like),
    ("hardswish log_sigmoid_forward rrelu_with_noise native_layer_norm _fused_rms_norm native_group_norm", _like),
    ("native_batch_norm _native_batch_norm_legit_no_training cudnn_batch_norm miopen_batch_norm", _like),
    ("segment_softmax segment_attention", _like),
    ("view _unsafe_view _reshape_alias squeeze unsqueeze", _reshaped),
    ("sum mean amax amin max min argmax argmin prod any all var std var_mean std_mean logsumexp", _along(1, ())),
    ("_softmax _log_softmax _safe_softmax cumsum cumprod glu flip sort", _along(1)),
    ("linalg_vector_norm topk roll", _along(2)),
    ("split split_with_sizes unsafe_split", _along(2, 0)),
    ("convolution nll_loss_forward _trilinear _scaled_dot_product_flash_attention_for_cpu", _leading),
    ("scatter scatter_add scatter_reduce index_add index_reduce index_copy", _scattered),
    ("t transpose", _transposed),
    ("mm bmm mv", _product),
    ("addmm baddbmm addmv", lambda tags, out, bias, *factors: _product(tags, out, *factors)),
    ("embedding", lambda tags, out, weight, index, *_: _taken(tags, out, weight, 0, index)),
    ("scatter_messages", lambda tags, out, *args: _messages(tags, out, args[2], args[4])),
]
RULES: dict[str, Rule] = {name: rule for names, rule in _KINDS for name in names.split()} | {
    "permute": _permuted,
    "select": _selected,
    "slice": _sliced,
    "constant_pad_nd": _padded,
    "repeat": _repeated,
    "cat": _concatenated,
    "stack": _stacked,
    "index_select": _taken,
    "index": _indexed,
    "gather": _gathered,
    "index_put": _put,
    "dot_along_edges": lambda tags, out, x, y, index, *_: _messages(tags, out, index, EDGE),
    "segment_reduce": _reduced,
    "segment_broadcast": _broadcast,
}
RULES |= dict.fromkeys(("new_empty", "new_zeros", "new_ones", "new_full"), lambda *_: UNRELATED)
