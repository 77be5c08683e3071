"""What a call returns and assigns to its arguments, put together again from the tensors of a replay."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from tdgraph.batch import GraphBatch
from tdgraph.graphed.containers import (
    CONSTANT,
    CONTAINER,
    PASSED_ON,
    TENSOR,
    assign,
    emptied,
    holder_of,
    items_of,
    kind_of,
    rebuild,
)
from tdgraph.graphed.graph_batch import GraphBatchView
from tdgraph.graphed.inputs import Inputs
from tdgraph.graphed.views import View, split_views
from tdgraph.internals.storages import BOOKKEEPING
from tdgraph.internals.symbolic import SYMBOLIC, formula
from tdgraph.pyg.write import Declarations
from tdgraph.static.errors import CannotReplay
from tdgraph.static.recorder import Recorder


@dataclasses.dataclass
class Filling:
    """What a replay's results are made of."""

    inputs: Inputs
    tensors: Sequence[Tensor]
    numbers: Sequence[Any]
    made: dict[int, Any]
    repeats_edits: bool


Builder = Callable[[Filling], Any]


@dataclasses.dataclass
class Results:
    """How a replay's outputs reach the caller.

    Attributes:
        formulas: of the numbers among the results.
        parts: from `split_views`.
        writes: for each input that the model writes to, its place and that of its new value among the outputs.
        marked: the inputs on which the model calls `requires_grad_`, with the argument.
    """

    build: Builder
    formulas: list[Any]
    parts: list[int | View]
    writes: list[tuple[int, int]]
    marked: list[tuple[int, bool]]

    def __post_init__(self) -> None:
        bases = [part.base for part in self.parts if isinstance(part, View) and isinstance(part.base, tuple)]
        # Whether a reshape is a view depends on the strides, and a recording's inputs are contiguous.
        self.contiguous = {at for kind, at in bases if kind == "inputs"} | {at for at, _ in self.writes}

    def __call__(self, inputs: Inputs, outputs: Sequence[Tensor], numbers: Sequence[Any], repeats_edits: bool) -> Any:
        tensors = [
            outputs[part] if isinstance(part, int) else part.make(inputs.tensors, outputs, numbers)
            for part in self.parts
        ]
        return self.build(Filling(inputs, tensors, numbers, {}, repeats_edits))


class StandIn:
    """The arguments that a recording runs on. Afterwards it tells what the call returned and assigned."""

    def __init__(self, inputs: Inputs, numbers: Sequence[Any], recorder: Recorder) -> None:
        arguments, tensors, containers, unread = inputs.stand_in(numbers, recorder.input)
        self._recorder, self._required = recorder, [tensor.requires_grad for tensor in inputs.tensors]
        self.arguments, self.tensors, self.containers = arguments, tensors, containers
        self.outputs: list[Tensor] = []
        self.formulas: list[Any] = []
        self._before = [list(items_of(holder_of(container))) for container in containers]
        self._builders: dict[int, Builder] = {}
        for name, parts in (("tensors", tensors), ("containers", containers), ("others", inputs.others)):
            self._builders.update({id(part): _input(name, at) for at, part in enumerate(parts)})
        self._builders.update({key: _input("unread", at) for key, at in unread.items()})

    def results(self, returned: Any) -> tuple[Results, list[Tensor]]:
        """For a call that `returned` this: how a replay's outputs reach the caller, and the fake tensors of those."""
        build, recorder = self._building(returned), self._recorder
        outputs, parts = split_views(self.outputs, recorder, self.formulas)
        writes, marked = [], []
        for at, fake in enumerate(self.tensors):
            if recorder.slot(fake).writes:
                writes.append((at, len(outputs)))
                outputs.append(fake)
            if fake.is_leaf and fake.requires_grad != self._required[at]:
                marked.append((at, fake.requires_grad))
        return Results(build, self.formulas, parts, writes, marked), outputs

    def _building(self, returned: Any) -> Builder:
        """What makes the call's result from a replay's tensors, and repeats its assignments to the arguments."""
        result, edits = self._builder(returned), list(self._edits())

        def build(filling: Filling) -> Any:
            if not (edits and filling.repeats_edits):
                return result(filling)
            inputs = filling.inputs
            before = [
                {store: dict(fields) for store, fields in view._stores.items()} for _, view in inputs.views.values()
            ]
            values = [[(name, part(filling)) for name, part in parts] for _, _, parts in edits]
            for (at, removed, _), items in zip(edits, values):
                holder = holder_of(inputs.containers[at])
                for name in removed:
                    del holder[name]
                assign(holder, items)
            inputs.finish(before)
            return result(filling)

        return build

    def _edits(self) -> Iterator[tuple[int, list[Any], list[tuple[Any, Builder]]]]:
        for at, (container, before) in enumerate(zip(self.containers, map(dict, self._before))):
            holder = holder_of(container)
            changed = [
                (name, part) for name, part in items_of(holder) if name not in before or before[name] is not part
            ]
            if changed or len(holder) != len(before):
                is_dict = isinstance(holder, dict)
                removed = [name for name in before if name not in holder] if is_dict else []
                yield (
                    at,
                    removed,
                    [(name, self._builder(part)) for name, part in (changed if is_dict else items_of(holder))],
                )

    def _builder(self, value: Any) -> Builder:
        if id(value) in self._builders and type(value) is not tuple:
            return self._builders[id(value)]
        key, kind = id(value), kind_of(type(value))
        if isinstance(value, SYMBOLIC):
            self.formulas.append(formula(value))
            return _filled("numbers", len(self.formulas) - 1)
        if isinstance(value, weakref.ref):  # to a storage's graph
            parent = self._builder(value())
            return lambda filling: weakref.ref(parent(filling))
        if kind == TENSOR and self._recorder.is_fake(value):
            self._builders[key] = _filled("tensors", len(self.outputs))
            self.outputs.append(value)
            return self._builders[key]
        if kind in (TENSOR, CONSTANT) or isinstance(value, Declarations):  # a real tensor is the model's own
            return lambda _: value
        if kind != CONTAINER or type(value) is GraphBatchView:
            raise CannotReplay(
                f"returns a {type(value).__name__}", "Return tensors, in tuples, lists, dicts or dataclasses."
            )
        empty, parts = emptied(value), []  # type: ignore[var-annotated]

        def build(filling: Filling) -> Any:
            if key in filling.made:
                return filling.made[key]
            return rebuild(
                empty if isinstance(empty, type) else emptied(empty),
                lambda: [(name, part(filling)) for name, part in parts],
                filling.made,
                key,
            )

        self._builders[key] = build
        parts += [(name, self._builder(part)) for name, part in items_of(holder_of(value))]
        return build


def _input(name: str, at: int) -> Builder:
    def build(filling: Filling) -> Any:
        part = getattr(filling.inputs, name)[at]
        return next((batch for batch, view in filling.inputs.views.values() if view is part), part)

    return build


def _filled(name: str, at: int) -> Builder:
    return lambda filling: getattr(filling, name)[at]


def differences(first: Any, second: Any, seen: set[int]) -> Iterator[tuple[Any, Any]]:
    """The pairs of leaves of two results that are not the same object; or two parts whose structures differ."""
    if first is second or id(first) in seen or isinstance(first, PASSED_ON):
        return
    if type(first) is not type(second) or kind_of(type(first)) != CONTAINER or isinstance(first, GraphBatch):
        yield first, second
        return
    seen.add(id(first))
    mine, theirs = dict(items_of(holder_of(first))), dict(items_of(holder_of(second)))
    if mine.keys() != theirs.keys():
        yield first, second
        return
    for name, part in mine.items():
        if name not in BOOKKEEPING:
            yield from differences(part, theirs[name], seen)
