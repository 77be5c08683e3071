"""`ignore_padding`: it tags the fields of a batch, and acts on the calls whose arguments have tags.

Tags travel below autograd, where operations are few (provenance.py). Calls are replaced above it (norms.py), so the
backward pass needs no tags, and may run after the block.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tdgraph.nn.masks import Tracker, active, refuse_checkpoint, tensors_in
from tdgraph.nn.norms import STAND_INS, real_values
from tdgraph.nn.padded_fields import mark_fields
from tdgraph.nn.provenance import UNRELATED, Axis, Tag

_FACTORIES = {"empty", "zeros", "ones", "full", "rand", "randn", "arange", "expand"}
_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


def ignore_padding(batch: Any) -> contextlib.AbstractContextManager[None]:
    """A `with` block in which norms and pools leave out the padding of a batch.

    It holds in this thread, for whatever is computed from `batch` within the block.

    Args:
        batch: a `Batch` or a `GraphBatch` that `pad_to` padded.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from tdgraph import GraphBatch
        >>> from tdgraph.nn import global_mean_pool, ignore_padding
        >>> batch = GraphBatch.from_pyg([Data(x=torch.ones(2, 1))]).pad_to(nodes=4)
        >>> with ignore_padding(batch):
        ...     global_mean_pool(batch.x, None)
        tensor([[1.]])
    """
    if getattr(batch, "graph_mask", None) is None:
        raise ValueError("This batch has no 'graph_mask'. Pad it first, by pad_to.")
    return _block(batch)


@contextlib.contextmanager
def _block(batch: Any) -> Iterator[None]:
    """An inner block adds its batch to the outer one's. All tags end with the outermost."""
    with contextlib.ExitStack() as stack:
        tracker = active.tracker or Tracker()
        with tracker.paused():
            mark_fields(tracker, batch)
        if active.tracker is None:
            stack.callback(setattr, active, "tracker", None)
            active.tracker = tracker
            stack.enter_context(tracker)
            stack.enter_context(_RealRows(tracker))
        yield


class _Count(int):
    """The size of a padded dimension, so that `torch.zeros(x.size(0))` comes from `x` too."""

    mask: Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class _RealRows(TorchFunctionMode):
    def __init__(self, tracker: Tracker) -> None:
        super().__init__()
        self.tracker = tracker

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracker, kwargs, name = self.tracker, kwargs or {}, getattr(func, "__name__", "")
        if tracker.is_paused:
            return func(*args, **kwargs)
        if func in _BACKWARD:
            return self._backward(func, args, kwargs)
        if func is Tensor.size or func == Tensor.shape.__get__:  # type: ignore[attr-defined]
            return self._size(*args, **kwargs) if tracker.tag(args[0]).axes else func(*args, **kwargs)
        operands = tensors_in([args, *kwargs.values()])
        tags = [tracker.tag(x) for x in operands]
        if any(tag is not UNRELATED for tag in tags):
            if func in STAND_INS and (result := STAND_INS[func](tracker, *args, **kwargs)) is not None:
                refuse_checkpoint()
                return result
            is_in_place = name == "__setitem__" or name.startswith("__i") or name.endswith("_") > name.endswith("__")
            if func is Tensor.__deepcopy__:  # it copies the storage
                return tracker.mark(func(*args, **kwargs), tags[0])
            if learned := [tag for x, tag in zip(operands, tags) if x.requires_grad]:
                refuse_checkpoint()
                if torch.is_grad_enabled() and not is_in_place and any(tag is UNRELATED for tag in learned):
                    return self._call_with_finite_padding(func, name, args, kwargs)
        result = func(*args, **kwargs)
        if name.removeprefix("new_") in _FACTORIES or name.startswith("scatter_messages"):
            self._mark_counted(result, name, [*args, *kwargs.values()])
        return result

    def _backward(self, func: Any, args: Any, kwargs: Any) -> Any:
        with self.tracker.paused():
            gradients = func(*args, **kwargs)
        if isinstance(gradients, tuple):  # such as forces
            for x, gradient in zip(args[1], gradients):
                if gradient is not None and isinstance(x, Tensor) and gradient.shape == x.shape:
                    self.tracker.mark(gradient, self.tracker.tag(x))
        return gradients

    def _size(self, x: Tensor, dim: int | None = None) -> Any:
        sizes, tag = list(x.shape), self.tracker.tag(x)
        for axis in tag.axes:
            if len(axis.real) == sizes[axis.dim] and len(tag.on([axis.dim])) == 1:
                count = sizes[axis.dim] = _Count(sizes[axis.dim])
                count.mask = axis.real
        return torch.Size(sizes) if dim is None else sizes[dim]

    def _mark_counted(self, out: Tensor, name: str, args: list[Any]) -> None:
        """Tag a new tensor by the sizes that it was asked to have."""
        if name.startswith("scatter_messages"):
            sizes = args[5:6]
        elif name == "arange":
            sizes = [size for size in args[:2] if isinstance(size, _Count)]
        else:
            whole = next((size for size in args if isinstance(size, (tuple, list))), None)
            sizes = [size for size in args if isinstance(size, int)] if whole is None else list(whole)
        tag = self.tracker.tag(out)
        for dim, (size, actual) in enumerate(zip(sizes, out.shape)):
            if isinstance(size, _Count) and size == actual and not tag.on([dim]):
                tag = Tag((*tag.axes, Axis(dim, size.mask)), (size.mask,) if name == "arange" else tag.targets)
                self.tracker.mark(out, tag)

    def _call_with_finite_padding(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        """A call on padded rows and a parameter. Padding goes in as a finite value, and no gradient comes back from it.

        Otherwise a NaN in it, even times a gradient of 0, would reach the gradient of the parameter.
        """
        tracker, filler = self.tracker, int("div" in name or "pow" in name)

        def masked(x: Any, is_result: bool = False) -> Any:
            if type(x) in (tuple, list):
                return type(x)(masked(part, is_result) for part in x)
            if not (tag := tracker.tag(x)).axes or not x.is_floating_point():
                return x
            with tracker.paused():
                return tracker.mark(torch.where(real_values(x, tag.axes), x, x.detach() if is_result else filler), tag)

        return masked(func(*masked(args), **{key: masked(value) for key, value in kwargs.items()}), is_result=True)
