"""The arguments of a call, taken apart."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from torch import Tensor
from torch_geometric.data import Batch

from tdgraph.batch import GraphBatch
from tdgraph.graphed.containers import (
    CONSTANT,
    CONTAINER,
    NUMBER,
    PASSED_ON,
    TENSOR,
    UNREAD,
    emptied,
    holder_of,
    items_of,
    kind_of,
    rebuild,
)
from tdgraph.graphed.graph_batch import GraphBatchView, Unread
from tdgraph.internals.storages import BOOKKEEPING, counted_places
from tdgraph.static.errors import CannotReplay, current_line

_KINDS: dict[type, int] = {int: NUMBER, float: CONSTANT, str: CONSTANT, bool: CONSTANT}


def _is_unread(name: Any, value: Any) -> bool:
    """A list with a Python value for each graph, such as `smiles`, differs in every batch."""
    if type(value) is list:
        return name in BOOKKEEPING or (bool(value) and isinstance(value[0], (str, np.ndarray))) or len(value) > 64
    return name in BOOKKEEPING


class Inputs:
    """The parts of `arguments`, in a fixed order.

    Attributes:
        key: the structure, and all about it that a recording takes for granted but for the numbers.
        numbers: the sizes of all tensors, and the integers.
        containers, unread: the parts that a result may refer to. A recording may not look into the unread ones.
        others: the objects that are watched as Python state, such as a module or a configuration.
    """

    def __init__(self, arguments: Any) -> None:
        self.arguments = arguments
        self.key: list[Any] = []
        self.tensors: list[Tensor] = []
        self.numbers: list[int] = []
        self.containers: list[Any] = []
        self.unread: list[Any] = []
        self.others: list[Any] = []
        self.views: dict[int, tuple[GraphBatch, GraphBatchView]] = {}
        self._places: dict[int, int] = {}  # of what has been seen, in `key`
        self._starts: dict[Any, int] = {}  # in `numbers`: of a tensor by `id`, and of an integer by its holder and name
        self._visit(arguments)

    def _visit(self, container: Any) -> None:
        key, places = self.key, self._places
        if type(container) is GraphBatch:
            if (view := GraphBatchView.of(container)) is None:
                key.append(GraphBatch)
                return self.unread.append(container)
            self.views[id(container)] = container, view
            container = view
        self.containers.append(container)
        holder = holder_of(container)
        key += type(container), tuple(holder) if isinstance(holder, dict) else len(holder)
        for name, value in items_of(holder):
            if (kind := _KINDS.get(type(value))) is None:
                kind = _KINDS[type(value)] = kind_of(type(value))
            if kind == CONSTANT or (kind == NUMBER and value < 0):
                key += type(value), value if value or type(value) is not float else repr(value)  # -0.0 equals 0.0
            elif kind == NUMBER:
                self._starts[id(holder), name] = len(self.numbers)
                self.numbers.append(value)
                key.append(int)
            elif kind == UNREAD or (kind == CONTAINER and _is_unread(name, value)):
                self.unread.append(value)
                key += Unread, type(value)
            elif id(value) in places and type(value) is not tuple:
                key.append(places[id(value)])
            else:
                places[id(value)] = len(key)
                if kind == TENSOR:
                    self._starts[id(value)] = len(self.numbers)
                    self.tensors.append(value)
                    self.numbers += () if value.is_nested else value.shape
                    key += (
                        type(value),
                        value.layout,
                        value.dtype,
                        value.device,
                        value.dim(),
                        value.requires_grad,
                        value.is_leaf,
                    )
                    key += [item for item in vars(value).items() if _KINDS.get(type(item[1])) in (NUMBER, CONSTANT)]
                elif kind == CONTAINER:
                    self._visit(value)
                else:
                    self.others.append(value)
                    key += object, id(value)

    def counted(self) -> dict[int, tuple[Any, int]]:
        """The places in `numbers` that a batch says will vary: for each a store, and 1 if it is the size of offsets."""
        found = {}
        for container in self.containers:
            is_view = type(container) is GraphBatchView
            places = (
                container.counted_places()
                if is_view
                else counted_places(container)
                if isinstance(container, Batch)
                else ()
            )
            for holder, name, dim, store in places:
                place = self._starts[id(holder), name] if dim is None else self._starts[id(holder[name])] + dim
                found[place] = store, int(name.endswith("ptr") and dim is not None and self.numbers[place] > 0)
        return found

    def stand_in(
        self, numbers: Sequence[Any], fake: Callable[[Tensor, Sequence[Any]], Tensor]
    ) -> tuple[Any, list[Tensor], list[Any], dict[int, int]]:
        """A copy of the arguments with these `numbers` and with fake tensors; its tensors and its containers; and by
        the `id` of each `Sealed` in it, the place of the unread value that it stands for.
        """
        made: dict[int, Any] = {}
        for tensor in self.tensors:
            start = self._starts[id(tensor)]
            made[id(tensor)] = fake(tensor, numbers[start : start + tensor.dim()])
        unread: dict[int, int] = {}
        places = {id(value): at for at, value in enumerate(self.unread)}

        def convert(holder: Any, name: Any, value: Any) -> Any:
            if type(value) is int and (id(holder), name) in self._starts:
                return numbers[self._starts[id(holder), name]]
            if isinstance(value, PASSED_ON):
                return (
                    weakref.ref(made[id(value())]) if isinstance(value, weakref.ref) and id(value()) in made else value
                )
            if id(value) in places:
                made[id(value), name] = sealed = Sealed(name)  # type: ignore[index]
                unread[id(sealed)] = places[id(value)]
                return sealed
            value = self.views[id(value)][1] if id(value) in self.views else value
            if id(value) not in made and kind_of(type(value)) == CONTAINER:
                parts = holder_of(value)
                rebuild(
                    emptied(value),
                    lambda: [(key, convert(parts, key, part)) for key, part in items_of(parts)],
                    made,
                    id(value),
                )
            return made.get(id(value), value)

        arguments = convert(None, None, self.arguments)
        return (
            arguments,
            [made[id(tensor)] for tensor in self.tensors],
            [made[id(part)] for part in self.containers],
            unread,
        )

    def finish(self, before: list[dict[Any, dict[str, Any]]]) -> None:
        for (batch, view), fields in zip(self.views.values(), before):
            view.write_back(batch, fields)


class Sealed:
    """Stands for a value that differs between calls, and is no tensor. It can be passed on, and nothing else."""

    def __init__(self, name: Any) -> None:
        self.name = name

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        remedy = "Give the model tensors; for the graphs of a batch, use `batch` and `ptr`."
        raise CannotReplay(f"reads `{self.name}`, which holds Python or NumPy values", remedy, current_line())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    def __deepcopy__(self, memo: Any) -> Sealed:
        return self

    __iter__ = __len__ = __getitem__ = __bool__ = __eq__ = __contains__ = __array__ = __str__ = _refuse  # type: ignore[assignment]
    __hash__ = object.__hash__
