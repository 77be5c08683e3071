"""The state of a `GraphBatch`: its `Packed`, and what was derived from that and handed out."""

from __future__ import annotations

import operator
from typing import Any, TypeVar

import torch
from torch import Tensor

from tdgraph.batch.tensordict_view import ENTRIES, TensorDictView
from tdgraph.internals.tensordict import Hooks, entries, unchecked
from tdgraph.internals.torch import is_transformed, is_within_export
from tdgraph.ops.derived import Derived
from tdgraph.ops.segments import undo_writes
from tdgraph.packed.indices import check_indices, shift
from tdgraph.packed.keys import Key, field_name
from tdgraph.packed.model import Packed

Self = TypeVar("Self", bound="Core")


def _sources(packed: Packed, key: Key) -> list[Any]:
    """What a shifted index is derived from."""
    role = packed.schema.roles[key]
    return [packed.columns[key], packed.offsets(role.set), *map(packed.offsets, role.points_to)]


def _entries_of(value: list[Any] | dict[Any, Any]) -> list[Any]:
    if isinstance(value, list):
        return value.copy()
    return [part for entry in value.values() for part in (_entries_of(entry) if type(entry) is dict else [entry])]


def _checked_shift(packed: Packed, key: Key) -> Tensor:
    role = packed.schema.roles[key]
    if role.bounds == "warning":  # it may have come in as a single graph, which is not shifted
        check_indices(packed, [key])
    return shift(packed.columns[key], role, packed.segments)


class Core(Hooks):
    _packed: Packed | None  # None until the view that tensordict made is read back
    _single: bool  # one graph, with batch_size []
    _view: TensorDictView | None
    _shifted: Derived  # each index as it was handed out
    _selector: Any
    _built: tuple[Key, Any, list[Any]] | None = None  # the list or dict that was read last, and its entries then

    @classmethod
    def _of(cls: type[Self], packed: Packed | None, single: bool = False) -> Self:
        batch = object.__new__(cls)
        batch.__dict__.update(_packed=packed, _single=single, _view=None, _shifted=Derived(), _selector=None)
        return batch

    def _like(self: Self, packed: Packed) -> Self:
        """Other graphs or values, with or without a batch dimension as this is."""
        return self._of(packed, self._single)

    def _current(self) -> Packed:
        """The graphs as they are now. Every operation starts here."""
        if self._view is not None and self._view.has_changed():
            self._read_back(self._view)
        packed = self._packed
        assert packed is not None
        if not torch.compiler.is_compiling():
            self._refuse_writes(packed)
        return packed

    def _watched(self, key: Key, value: list[Any] | dict[Any, Any]) -> Any:
        """`value`, which was built for this read. The next operation raises if it was written to."""
        if not torch.compiler.is_compiling():
            self.__dict__["_built"] = key, value, _entries_of(value)
        return value

    def _stop_watching(self, value: Any) -> None:
        """A changed list or dict that is assigned is not lost."""
        if self._built is not None and self._built[1] is value:
            self.__dict__["_built"] = None

    def _refuse_writes(self, packed: Packed) -> None:
        if self._built is not None:
            field, value, then = self._built
            self.__dict__["_built"] = None
            if len(now := _entries_of(value)) != len(then) or not all(map(operator.is_, now, then)):
                raise RuntimeError(
                    f"{field_name(field)} was changed in place. It is built at each read, so the change has not "
                    f"reached the batch. Assign instead: batch.{field[1]} = new_value; or change a copy of it."
                )
        if self._shifted and (key := self._shifted.pop_written()):
            raise RuntimeError(
                f"{field_name(key)} was changed in place. It is a shifted copy, so the change has not reached "
                f"the batch. Assign instead: batch.{key[1]} = new_value."
            )
        for segments in packed.segments.values():
            if name := undo_writes(segments):
                raise RuntimeError(
                    f"'{'batch' if name == 'index' else name}' was changed in place. It is derived from the sizes "
                    f"of the graphs, so the change is undone. Change a clone of it instead."
                )

    @torch.compiler.disable
    def _read_back(self, view: TensorDictView) -> None:
        before = self._packed
        try:
            self._store(view.read_back(before))
        except Exception:
            if before is not None:
                view.refresh(before)
            raise

    def _store(self, packed: Packed) -> None:
        shifted: Any = self._shifted
        for key in list(shifted):
            if key not in packed.columns or not shifted.is_from(key, _sources(packed, key)):
                del shifted[key]
        self.__dict__.update(_packed=packed, _selector=None)
        if self._view is not None:
            self._view.refresh(packed)

    def _replace(self, packed: Packed) -> None:
        """The one way in which a batch's own methods change it."""
        if self.is_locked:
            raise RuntimeError("This batch is locked. Unlock it or the TensorDict that holds it, or edit a clone.")
        self._store(packed)

    def _index(self, packed: Packed, key: Key) -> Tensor:
        """An index field that counts through the batch."""
        column, role = packed.columns[key], packed.schema.roles[key]
        if torch.compiler.is_compiling() or column.requires_grad or is_transformed():
            return shift(column, role, packed.segments)
        if role.set in packed.schema.unseen:
            self._store(packed.with_unseen(packed.schema.unseen - {role.set}))
        return self._shifted.fetch(key, _sources(packed, key), lambda: _checked_shift(packed, key))

    def _entries(self, *names: str) -> Any:
        packed = self._current()
        if self._view is None:
            self.__dict__["_view"] = TensorDictView(unchecked(self.batch_size, packed.device), foreign=False)
        assert self._view is not None
        self._view.fill(packed, names)
        return self._view.root

    def _level(self, name: str) -> Any:
        return entries(self._entries(name))[name]

    def _root(self) -> Any:
        if is_within_export():
            raise TypeError(
                "torch.export takes tensors, not a GraphBatch. Pass its fields, such as (batch.x, batch.edge_index, "
                "batch.ptr), and pool with tdgraph.ops.segment_reduce(x, ptr)."
            )
        # tensordict may be in the middle of its own work, with leaves that disagree, so they are not read here.
        if self._view is not None and len(self._view.filled) == len(ENTRIES):
            return self._view.root
        return self._entries(*ENTRIES)

    @classmethod
    def _adopt(cls: type[Self], tensordict: Any) -> Self:
        batch = cls._of(None, not tensordict.batch_dims)
        batch.__dict__["_view"] = TensorDictView(tensordict, foreign=True)
        return batch

    def _derived(self, result: Any) -> None:
        if result._packed is None and self._view is not None:
            result._view.sizes_hint = self._view.sizes_hint if self._packed is None else self._packed.segments

    @property
    def batch_size(self) -> torch.Size:
        """[B], or [] for a single graph."""
        if self._packed is None:
            return self._root().batch_size
        return torch.Size(() if self._single else (len(self._packed),))

    @property
    def device(self) -> torch.device:
        """The device of all the tensors."""
        if self._packed is None and self._root().device is not None:
            return self._root().device
        return (self._current() if self._packed is None else self._packed).device

    @property
    def is_locked(self) -> bool:
        """Whether edits are refused, after `lock_()` or within a locked TensorDict."""
        return self._view is not None and self._view.root.is_locked

    @property
    def names(self) -> list[None]:
        """The names of the batch dimensions, as for any TensorClass. They are always None."""
        return [None] * len(self.batch_size)
