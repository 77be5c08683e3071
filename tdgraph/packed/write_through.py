"""A field that had to be copied to be read in one piece, and whose in-place writes must still reach the graphs."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_WRITING = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}
_NOT_WRITING = {"requires_grad_", "share_memory_", "detach_"}


class Origin:
    """Keeps one copy, `values`, in step with a stored field.

    Args:
        versions: gives another result after each write to the stored field.
    """

    def __init__(
        self, values: Tensor, read: Callable[[], Tensor], write: Callable[[Tensor], None], versions: Callable[[], Any]
    ) -> None:
        self.values, self.read, self.write, self.versions, self.seen = values, read, write, versions, versions()

    def refresh(self) -> None:
        """Before a write, which would else bring back old values."""
        if self.seen != (versions := self.versions()):
            self.values.data.copy_(self.read().detach())
            self.seen = versions

    def store(self) -> None:
        try:
            self.write(self.values)
        except BaseException:
            self.values.data.copy_(self.read().detach())
            raise
        self.seen = self.versions()

    def wrap_views(self, result: Any) -> Any:
        """`result`, with each view of the copy as a `FieldCopy`."""
        if type(result) in (tuple, list):
            return type(result)(map(self.wrap_views, result)) if result and isinstance(result[0], Tensor) else result
        is_dense = type(result) is Tensor and result.layout is torch.strided
        if is_dense and result.untyped_storage() is self.values.untyped_storage():
            result = result.as_subclass(FieldCopy)
            result.origin = self
        return result


def _copies(*values: Any) -> list[FieldCopy]:
    flat = [part for value in values for part in (value if type(value) in (list, tuple) else [value])]
    return [value for value in flat if isinstance(value, FieldCopy)]


def _call_as_tensor(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return Tensor.__torch_function__(function, (), args, kwargs)


class FieldCopy(Tensor):
    """A view of an `Origin`'s values. Whatever is computed from it, copied or pickled is a plain tensor."""

    origin: Origin

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        operands = [*args, *kwargs.values()]
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise TypeError("A field of a data set cannot be replaced through .data. Write field.copy_(values).")
        is_in_place = name.endswith("_") and not name.endswith("__") and name not in _NOT_WRITING
        first = operands[:1] if is_in_place or name in _WRITING or kwargs.get("inplace") else []
        written = {target.origin for target in _copies(*first, kwargs.get("out"))}
        for origin in written:
            origin.refresh()
        result = _call_as_tensor(func, *args, **kwargs)
        for origin in written:
            origin.store()
        if name in ("numpy", "__array__") and not result.flags.owndata:
            result.flags.writeable = False  # nothing would tell of such a write
        for operand in _copies(*operands[:1]):
            result = operand.origin.wrap_views(result)
        return result

    def plain(self) -> Tensor:
        return _call_as_tensor(Tensor.as_subclass, self, Tensor)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __format__(self, spec: str) -> str:
        return format(self.plain(), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self.plain().detach(), memo).requires_grad_(self.requires_grad)


class _Rebuilt:
    """A list or a dict that is made anew at each read, so that a write to it would be lost."""

    field: str

    def __setitem__(self, *_: Any) -> None:
        raise TypeError(
            f"dataset.{self.field} is put together at each read, so this write would not reach the graphs. Edit a copy "
            f"of it, and write graphs = GraphBatch.from_pyg(dataset); graphs[{self.field!r}] = edited."
        )

    __delitem__ = __setitem__

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        plain = self.copy()  # type: ignore[attr-defined]
        return type(plain), (plain,)


class RebuiltList(_Rebuilt, list[Any]):
    pass


class RebuiltDict(_Rebuilt, dict[Any, Any]):  # type: ignore[misc]
    pass
