"""The tags of tensors while `ignore_padding` is at work in this thread, and what tdgraph's own pools ask of them."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tdgraph.internals.dispatch import TorchDispatchMode
from tdgraph.internals.torch import base_of
from tdgraph.nn.provenance import RULES, UNRELATED, Tag, pointwise

_BATCH_NORMS = {"native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm", "miopen_batch_norm"}


def tensors_in(values: Any) -> list[Tensor]:
    if isinstance(values, (tuple, list)):
        return [tensor for value in values for tensor in tensors_in(value)]
    return [values] if isinstance(values, Tensor) else []


def refuse_lost(tag: Tag, what: str) -> None:
    if tag.lost:
        raise ValueError(
            f"ignore_padding cannot tell which rows of the input of {what} are padding: it lost track of them at "
            f"'{tag.lost}'. Select the real rows first, as in x[batch.node_mask]."
        )


def refuse_checkpoint() -> None:
    """The backward pass would run the block again, with no tags."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        is_within = frame.f_globals.get("__name__") == "torch.utils.checkpoint"
        if is_within and (torch.is_grad_enabled() or frame.f_code.co_name == "forward"):
            raise ValueError(
                "ignore_padding cannot follow padding into torch.utils.checkpoint. Call the block directly, "
                "or use batches without padding."
            )
        frame = frame.f_back


def _statistics_over(name: str, x: Tensor, args: Sequence[Any]) -> Sequence[int]:
    """The dimensions over which an ATen norm or pool mixes its input."""
    if name.startswith("batch_norm_stats") or (name in _BATCH_NORMS and args[-3]):
        return [0, *range(2, x.dim())]
    if name in ("native_layer_norm", "_fused_rms_norm"):
        return range(x.dim() - len(args[1]), x.dim())
    if name == "native_group_norm" or "pool" in name:
        return range(1, x.dim())
    if name in ("mean", "var", "std", "var_mean", "std_mean") and len(args) > 1:
        return [dim % x.dim() for dim in args[1] or range(x.dim())]
    if name == "linalg_vector_norm" and len(args) > 3 and args[3]:  # as in F.normalize
        return [dim % x.dim() for dim in args[2] or range(x.dim())]
    return ()


class Tracker(TorchDispatchMode):
    """Carries tags from arguments to results. Under such a mode tdgraph's kernels are operators, so it sees them too.

    Attributes:
        sets: the masks of the batch's own sets, whose real rows come first.
        vectors: each `batch` vector, with its `ptr`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sets: list[Tensor] = []
        self.vectors: list[tuple[Tensor, Tensor]] = []
        self.is_paused = False
        self._tags = WeakIdKeyDictionary()

    def tag(self, x: Any) -> Tag:
        return self._tags.get(x, UNRELATED) if isinstance(x, Tensor) else UNRELATED

    def mark(self, x: Tensor, tag: Tag) -> Tensor:
        if x.dim() and (tag.axes or tag.targets or tag.lost):
            self._tags[x] = tag
        else:
            self._tags.pop(x, None)
        return x

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = [] if self.is_paused else tensors_in([args, *kwargs.values()])
        if not any(x in self._tags for x in operands):
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__.removesuffix("_")
        if torch.is_inference_mode_enabled():  # in which composite operators arrive whole
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        first = self.tag(operands[0])
        if first is not UNRELATED and (dims := _statistics_over(name, operands[0], args)):
            if 0 in dims:
                refuse_lost(first, name)
            if first.on(dims):
                raise ValueError(
                    f"ignore_padding cannot leave the padding out of '{name}' over dimension {first.on(dims)[0].dim}. "
                    "Select the real rows first, as in x[batch.node_mask]."
                )
        is_in_place = torch.Tag.inplace_view in func.tags
        if is_in_place:  # the rule needs the shape from before
            args, target = (self.mark(args[0].detach(), first), *args[1:]), args[0]
            result = func(target, *args[1:], **kwargs)
        else:
            result = func(*args, **kwargs)
        if "offsets" in kwargs:  # as tdgraph's own segment_reduce takes it
            args = args[0], kwargs["offsets"]
        elif name == "sort" and "dim" in kwargs:
            args = args[0], kwargs["dim"]
        for place, out in enumerate(tensors_in(result)):
            tag = self._derive(func, name, out, place, args) if out.dim() else UNRELATED
            if tag is None:
                cause = next((self.tag(x).lost for x in operands if self.tag(x).lost), name)
                tag = Tag(lost=cause)
            self.mark(out, tag)
            if not is_in_place and any(out is x for x in operands):
                self._written(out, tag, name)
        return result

    def _derive(self, func: Any, name: str, out: Tensor, place: int, args: Any) -> Tag | None:
        if any(x.layout is not torch.strided or x.is_nested for x in tensors_in([out, args])):
            return None
        if name == "unbind":
            return RULES["select"](self.tag, out, args[0], args[1] if len(args) > 1 else 0, place)
        if place and "norm" in name:  # statistics for the backward pass
            return UNRELATED
        rule = RULES.get(name)
        if rule is None and _is_pointwise(name):
            rule = pointwise
        return rule and rule(self.tag, out, *args)

    def _written(self, view: Tensor, tag: Tag, name: str) -> None:
        """What is written to a view is in its base too."""
        if (base := base_of(view)) is None or self.tag(base).axes or not (tag.axes or tag.lost):
            return
        fits = base.stride() == view.stride() and all(base.shape[axis.dim] == view.shape[axis.dim] for axis in tag.axes)
        self.mark(base, tag._replace(targets=()) if fits else Tag(lost=name))


@functools.cache
def _is_pointwise(name: str) -> bool:
    """torch does not tag every overload, nor every in-place form."""
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(torch.Tag.pointwise in getattr(packet, form).tags for form in packet.overloads())


class _Active(threading.local):
    tracker: Tracker | None = None


active = _Active()


def known_offsets(index: Tensor | None) -> Tensor | None:
    """The `ptr` of `index`, if that is a `batch` vector of the padded batch."""
    for vector, ptr in () if active.tracker is None else active.tracker.vectors:
        if vector is index:
            return ptr
    return None


def is_padded(x: Tensor | None) -> bool:
    """Whether `x` comes from the padded batch."""
    return active.tracker is not None and active.tracker.tag(x) is not UNRELATED


def one_segment(rows: Tensor) -> Tensor:
    """[2]: the offsets of one graph that has all `rows`, but for padding."""
    ends = torch.arange(2, device=rows.device)
    if (tracker := active.tracker) is None or (tag := tracker.tag(rows)) is UNRELATED:
        return ends * rows.shape[0]
    refuse_lost(tag, "a pool")
    refuse_checkpoint()
    real = tag.mask(0, len(rows))
    if real is not None and not any(real is mask for mask in tracker.sets) and not real[: int(real.sum())].all():
        raise ValueError("The padding of this pool's input lies among its real rows. Give it a 'batch' vector.")
    ptr = ends * (len(rows) if real is None else real.sum())
    return tracker.mark(ptr, Tag(targets=(ends.new_ones(1, dtype=torch.bool),)))
