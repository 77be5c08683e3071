"""What a `GraphBatch` does as a tensor with one batch dimension would."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from tdgraph.batch.convert import read_any
from tdgraph.batch.fields import FieldAccess
from tdgraph.batch.jagged import path_of, to_leaf
from tdgraph.batch.tensordict_view import LEVELS, with_leaves
from tdgraph.integrations import lightning
from tdgraph.internals.torch import parse_to
from tdgraph.packed import memory
from tdgraph.packed.field import declarations
from tdgraph.packed.indices import check_indices
from tdgraph.packed.join import cat
from tdgraph.packed.keys import field_name
from tdgraph.packed.model import Packed
from tdgraph.packed.roles import same
from tdgraph.packed.select import Selector, narrow, positions, select, wrapped

Self = TypeVar("Self", bound="TensorLike")


def _is_name(index: Any) -> bool:
    return isinstance(index, str) or (isinstance(index, tuple) and bool(index) and isinstance(index[-1], str))


def parse_index(index: Any, count: int) -> int | range | np.ndarray:
    """An index into `count` graphs, with no negative values."""
    if isinstance(index, tuple):
        parts = [part for part in index if part is not Ellipsis]
        if len(parts) > 1:
            raise IndexError(f"A GraphBatch has one batch dimension, but got {len(parts)} indices")
        index = parts[0] if parts else Ellipsis
    if index is Ellipsis or isinstance(index, slice):
        return range(count)[slice(None) if index is Ellipsis else index]
    array = index.numpy(force=True) if isinstance(index, Tensor) else np.asarray(index)
    if array.ndim > 1 or index is None or (array.dtype == bool and not array.ndim):
        raise IndexError("A GraphBatch has one batch dimension, and this index would give it more")
    if array.dtype == bool:
        if len(array) != count:
            raise IndexError(f"The mask has {len(array)} entries, but there are {count} graphs")
        return np.flatnonzero(array).astype(np.int64, copy=False)
    if array.size and (array.dtype.kind not in "iu" or (array.dtype == np.uint8 and isinstance(index, Tensor))):
        raise IndexError(f"Graphs are indexed by integers, slices or a bool mask, not by {array.dtype}")
    numbers = wrapped(np.ascontiguousarray(array, np.int64), count)
    return numbers if array.ndim else int(numbers[0])


def _only_dim_zero(dim: int, what: str) -> None:
    if dim not in (0, -1):
        raise IndexError(f"A GraphBatch has one batch dimension, so {what} takes dim=0, not dim={dim}")


class TensorLike(FieldAccess):
    def _graphs(self, what: str) -> Packed:
        if self._single:
            raise IndexError(f"A single graph has no batch dimension, so {what} fails. unsqueeze(0) gives it one.")
        return self._current()

    def __len__(self) -> int:
        """The number of graphs; as for any TensorClass, 0 without a batch dimension."""
        return self.batch_size[0] if self.batch_size else 0

    def __bool__(self) -> bool:
        return self._single or len(self) > 0

    def __iter__(self: Self) -> Iterator[Self]:
        if lightning.is_inferring_batch_size():
            return lightning.batch_size_tensors(self)  # type: ignore[return-value]
        packed = self._graphs("iterating")
        return (self._of(narrow(packed, at, at + 1), True) for at in range(len(packed)))

    def __getitem__(self, index: Any) -> Any:
        """A graph, by an int; a view, by a slice; a copy, by a list, a tensor or a mask; a field, by its name."""
        if _is_name(index):
            return self._item(index)
        if self._single:
            parts = [part for part in (index if isinstance(index, tuple) else (index,)) if part is not Ellipsis]
            if not parts or (len(parts) == 1 and parts[0] is None):
                return self._of(self._current(), not parts)
        packed = self._graphs("indexing")
        chosen = parse_index(index, len(packed))
        if isinstance(chosen, int):
            return self._of(narrow(packed, chosen, chosen + 1), True)
        if isinstance(chosen, range) and chosen.step == 1:
            return self._like(narrow(packed, chosen.start, chosen.start + len(chosen)))
        if self._selector is None or not self._selector.is_current():
            self.__dict__["_selector"] = Selector([packed])
        return self._like(self._selector(positions(chosen)))

    __getitems__ = __getitem__

    def __setitem__(self, index: Any, value: Any) -> None:
        """Replace graphs by others of any size, or assign a field by its name. Views keep the old graphs."""
        if _is_name(index):
            self.set_field(index, value)
            return
        packed = self._graphs("assigning graphs")
        places = positions(parse_index(index, len(packed)))
        new = read_any(value, None if isinstance(value, TensorLike) else declarations(packed.schema))[0]
        if len(new) not in (1, len(places)):
            raise ValueError(f"The index names {len(places)} graphs, but {len(new)} were given")
        if len(places):
            order = np.arange(len(packed), dtype=np.int64)
            order[places] = len(packed) + np.arange(len(new))
            self._replace(select(cat([packed, new], [int(order.argmin()), int(places[0])]), order))

    def split(self: Self, split_size: int | Sequence[int], dim: int = 0) -> tuple[Self, ...]:
        """Views of `split_size` graphs each, or of these sizes."""
        _only_dim_zero(dim, "split")
        packed = self._graphs("split")
        if isinstance(split_size, (int, np.integer)):
            if split_size < 1:
                raise ValueError(f"split_size must be at least 1, not {split_size}")
            stops = [*range(split_size, len(packed), split_size), len(packed)]
        else:
            sizes = list(map(operator.index, split_size))
            if sum(sizes) != len(packed) or min(sizes, default=0) < 0:
                raise ValueError(f"The sizes {sizes} do not add up to the {len(packed)} graphs")
            stops = list(itertools.accumulate(sizes))
        return tuple(self._of(narrow(packed, start, stop)) for start, stop in itertools.pairwise([0, *stops]))

    def chunk(self: Self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        """At most `chunks` views of equal size, but for the last."""
        if chunks < 1:
            raise ValueError(f"chunks must be at least 1, not {chunks}")
        return self.split(-(-len(self) // chunks) or [0] * chunks, dim)

    def unbind(self: Self, dim: int = 0) -> tuple[Self, ...]:
        """Each graph, as a view."""
        _only_dim_zero(dim, "unbind")
        return tuple(self.__iter__())

    def unsqueeze(self: Self, dim: int = 0) -> Self:
        """A single graph as a batch of one."""
        _only_dim_zero(dim, "unsqueeze")
        return self[None]

    def squeeze(self: Self, dim: int = 0) -> Self:
        """A batch of one as a single graph."""
        _only_dim_zero(dim, "squeeze")
        return self[0] if len(self) == 1 else self

    @classmethod
    def _join(cls: type[Self], parts: Sequence[Any], dim: int, out: Any, single: bool) -> Self:
        what = "stack" if single else "cat"
        _only_dim_zero(dim, what)
        if out is not None or not len(parts):
            raise ValueError(f"{what} of graphs needs at least one part, and takes no out=")
        for at, part in enumerate(parts):
            if not isinstance(part, cls):
                raise TypeError(f"Part {at} is a {type(part).__name__}. Convert it with GraphBatch.from_pyg().")
            if part._single != single:
                advice = "a batch. Use torch.cat" if single else "a single graph. Use torch.stack or collate"
                raise ValueError(f"{what} cannot take part {at}, which is {advice}.")
        return cls._of(cat([part._current() for part in parts]))

    @classmethod
    def cat(cls: type[Self], tensors: Sequence[Self], dim: int = 0, *, out: None = None) -> Self:
        """Concatenate batches. `torch.cat` does the same."""
        return cls._join(tensors, dim, out, single=False)

    @classmethod
    def stack(cls: type[Self], tensors: Sequence[Self], dim: int = 0, *, out: None = None) -> Self:
        """Make a batch from single graphs of any sizes. `torch.stack` does the same."""
        return cls._join(tensors, dim, out, single=True)

    lazy_stack = maybe_dense_stack = stack

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = {"concat": "cat", "concatenate": "cat"}.get(func.__name__, func.__name__)
        if name not in ("cat", "stack", "split", "chunk", "unbind", "clone", "detach", "squeeze", "unsqueeze"):
            raise TypeError(f"torch.{name} makes no sense for graphs. Apply it to a field, such as batch.x.")
        return getattr(cls, name)(*args, **(kwargs or {}))

    def _map_tensors(self: Self, function: Callable[[Tensor], Tensor]) -> Self:
        return self._like(memory.map_tensors(self._current(), lambda _, tensor: function(tensor)))

    def to(self: Self, *args: Any, **kwargs: Any) -> Self:
        """A new batch on another device, or with its floating fields cast. It takes the arguments of `Tensor.to`."""
        copied = kwargs.pop("copy", False)
        device, dtype, non_blocking = parse_to(*args, **kwargs)
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"A batch casts its floating fields, and to a floating type only, not to {dtype}")
        device = device and torch.empty(0, device=device).device  # "cuda" has an index
        packed = self._current()
        if device is not None and packed.device.type == "cpu" != device.type and not torch.compiler.is_compiling():
            # Those of a loaded data set are unchecked so far, and on the device a check would wait.
            check_indices(packed, [key for key, role in packed.schema.roles.items() if role.is_bounded])
        moved = self._like(memory.to(packed, device, dtype, non_blocking))
        return moved.clone() if copied else moved

    def cpu(self: Self) -> Self:
        """A batch on the CPU."""
        return self.to("cpu")

    def cuda(self: Self, device: int | str | torch.device | None = None, non_blocking: bool = False) -> Self:
        """A batch on a CUDA device."""
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def clone(self: Self, recurse: bool = True) -> Self:
        """A copy. With `recurse=False` it is shallow, as `copy` is."""
        return self._like(memory.clone(self._current()) if recurse else self._current())

    def __copy__(self: Self) -> Self:
        """A shallow copy: it shares the tensors, and assigning a field to it leaves this batch as it is."""
        return self.clone(False)

    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        # A deep copy of a tensor would copy the whole storage that a slice is a view of.
        packed = memory.clone(self._current())
        columns = {
            key: column.detach().requires_grad_(column.requires_grad)
            if isinstance(column, Tensor)
            else copy.deepcopy(self._current().columns[key], memo)
            for key, column in packed.columns.items()
        }
        return self._like(packed.updated(columns=columns))

    def detach(self: Self) -> Self:
        """A batch that shares these values, outside autograd."""
        return self._map_tensors(Tensor.detach)

    def contiguous(self: Self) -> Self:
        """A batch whose dense tensors are contiguous."""
        return self._map_tensors(lambda tensor: tensor.contiguous() if tensor.layout is torch.strided else tensor)

    def pin_memory(self: Self) -> Self:
        """A batch in pinned memory, for fast copies to a GPU."""
        return self._map_tensors(Tensor.pin_memory)

    def consolidate(self: Self, *, pin_memory: bool = False, share_memory: bool = False) -> Self:
        """A copy whose tensors lie one after another in one block of memory."""
        return self._like(memory.consolidate(self._current(), pin_memory, share_memory))

    def is_consolidated(self) -> bool:
        """Whether the tensors lie in one block of memory, as `consolidate` leaves them."""
        return memory.is_consolidated(self._current())

    def share_memory_(self: Self) -> Self:
        """Move the fields to shared memory, in place."""
        for column in self._current().tensors().values():
            column.share_memory_()
        return self

    def is_shared(self) -> bool:
        """Whether all the fields are in shared memory."""
        return all(column.is_shared() for column in self._current().tensors().values() if column.numel())

    def set(self: Self, key: Any, item: Any, **_: Any) -> Self:
        """Assign a leaf by its path, such as ("graphs", "y"), or a field by its name."""
        if (key if isinstance(key, str) else key[0]) not in LEVELS:
            self.set_field(key, item)
            return self
        self._entries(*LEVELS).set(key, item)
        self._current()
        return self

    def update(self: Self, other: Any, *_: Any, **__: Any) -> Self:
        """Assign the fields of a dict by name; or take the graphs of a batch that has at least these fields."""
        if not isinstance(other, TensorLike):
            self.set_fields(other)
            return self
        new = other._current()
        field_keys = [key for key, role in self._current().schema.roles.items() if role.kind.is_field]
        lacking = [field_name(key) for key in field_keys if key not in new.columns]
        if other.batch_size != self.batch_size or lacking:
            fault = f"lacks {', '.join(lacking)}" if lacking else f"has the size {list(other.batch_size)}"
            raise ValueError(f"update replaces whole graphs, but the other batch {fault}")
        self._replace(new)
        return self

    def requires_grad_(self: Self, requires_grad: bool = True) -> Self:
        """Set `requires_grad` on every floating field, in place."""
        for column in self._current().tensors().values():
            if column.is_floating_point():
                column.requires_grad_(requires_grad)
        return self

    def apply(self: Self, fn: Callable[..., Any], *others: Self, inplace: bool = False) -> Self | None:
        """Apply `fn` to each tensor, jagged or dense, and to those of `others`, which have the same sizes.

        It must keep the number of rows. A field for which it returns None is dropped; None for all gives None.
        """
        return self.named_apply(lambda _, *leaves: fn(*leaves), *others, inplace=inplace)

    def named_apply(
        self: Self, fn: Callable[..., Any], *others: Self, nested_keys: bool = False, inplace: bool = False
    ) -> Self | None:
        """As `apply`, with the field's name first; with `nested_keys`, its path, such as ("nodes", "x")."""
        packed, rest = self._current(), [other._current() for other in others]
        leaves, unchanged = {}, set()
        for key, column in packed.columns.items():
            role = packed.schema.roles[key]
            path, ptr, given = path_of(key, role), packed.segments[role.set].ptr, [column]
            if isinstance(column, Tensor):
                for other in rest:
                    lengths = other.lengths(other.schema.roles[key].set) if key in other.columns else None
                    if lengths is None or not same(lengths, packed.lengths(role.set)):
                        raise ValueError(f"{field_name(key)} is missing or has other sizes in another batch")
                given = [to_leaf(operand.columns[key], role, ptr, self._single) for operand in (packed, *rest)]
                column = fn(path if nested_keys else path[-1], *given)
            if column is not None:
                leaves[path] = column
            if column is given[0]:
                unchanged.add(path)
        if packed.tensors() and not any(isinstance(leaf, Tensor) for leaf in leaves.values()):
            return self if inplace else None
        packed = with_leaves(packed, leaves, self._single, () if inplace else LEVELS, unchanged)
        if not inplace:
            return self._like(packed)
        self._replace(packed)
        return self

    def half(self: Self) -> Self:
        """A batch with its floating fields in float16."""
        return self.to(torch.float16)

    def bfloat16(self: Self) -> Self:
        """A batch with its floating fields in bfloat16."""
        return self.to(torch.bfloat16)

    def double(self: Self) -> Self:
        """A batch with its floating fields in float64."""
        return self.to(torch.float64)

    def float(self: Self) -> Self:
        """A batch with its floating fields in float32."""
        return self.to(torch.float32)

    copy = __copy__
