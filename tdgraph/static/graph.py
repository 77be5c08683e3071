"""A list of operator calls, none of which writes to a tensor. Recordings and static graphs both have this form."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch

from tdgraph.internals.dispatch import schema
from tdgraph.static.errors import Line

Size = Any  # an int, or a sympy formula if it varies between calls
_SEEDED = torch.Tag.nondeterministic_seeded
_VIEWS = ("_unsafe_view",)  # though their schemas do not say so


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """A tensor in a graph. It has no `node` if it comes from outside."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device
    node: Node | None = None

    @property
    def padded_dims(self) -> list[int]:
        return [dim for dim, size in enumerate(self.shape) if varies(size)]

    def like(self, shape: Sequence[Size] | None = None) -> Value:
        return Value(self.shape if shape is None else tuple(shape), self.dtype, self.device)

    def made_by(self, *names: str) -> Node | None:
        return self.node if self.node is not None and self.node.name in names else None

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One call. `node["dim"]` is an argument, by its name in the operator's schema.

    Attributes:
        outputs: with None for what is no tensor.
        read: the symbol of the number that this call takes from the data, as a size or for Python.
    """

    op: Any
    args: dict[str, Any]
    outputs: list[Any]
    line: Line = dataclasses.field(default_factory=Line)
    read: sympy.Symbol | None = None

    def __post_init__(self) -> None:
        self.name = schema(self.op).name
        for value in filter(None, self.outputs):
            value.node = self

    def __getitem__(self, name: str) -> Any:
        return self.args[name]

    @property
    def out(self) -> Value:
        return self.outputs[0]

    @property
    def inputs(self) -> list[Value]:
        return [leaf for leaf in leaves(self.args) if isinstance(leaf, Value)]

    def __repr__(self) -> str:
        return f"{self.outputs} = {self.op}({self.args})"


def varies(size: Any) -> bool:
    return isinstance(size, sympy.Basic)


def is_random(op: Any) -> bool:
    return _SEEDED in op.tags


def is_view(op: Any) -> bool:
    return op.is_view or schema(op).name in _VIEWS


def leaves(args: Mapping[str, Any]) -> Iterator[Any]:
    for argument in args.values():
        if isinstance(argument, (list, tuple)):
            yield from argument
        else:
            yield argument


def mapped(function: Callable[[Any], Any], args: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: list(map(function, argument)) if isinstance(argument, (list, tuple)) else function(argument)
        for name, argument in args.items()
    }


def bind(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All arguments of a call, by name."""
    signature = schema(op)
    return {**signature.defaults, **dict(zip(signature.positional, args)), **kwargs}


def unbind(op: Any, args: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The inverse of `bind`. The default of a dtype or a memory format is a bare number in a schema, so is left out."""
    signature = schema(op)
    named = {name: value for name, value in args.items() if name not in signature.positional}
    named = {
        name: value
        for name, value in named.items()
        if value is not signature.defaults[name] or name not in signature.optional
    }
    return [args[name] for name in signature.positional], named


def invoke(op: Any, args: Mapping[str, Any]) -> Any:
    positional, named = unbind(op, args)
    return op(*positional, **named)


def as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (list, tuple)) else [result]


def call_key(op: Any, args: Mapping[str, Any]) -> Hashable:
    """Equal for two calls that give the same result, unless `op` is random. It tells 1 from 1.0, and 0.0 from -0.0."""
    frozen = mapped(lambda leaf: repr(leaf) if isinstance(leaf, (int, float, complex)) else leaf, args)
    return op, *(tuple(argument) if isinstance(argument, list) else argument for argument in frozen.values())


@dataclasses.dataclass
class Graph:
    """Calls in an order in which they can run.

    Attributes:
        results: what the graph is run for, in named groups. None stands for a result that is absent.
    """

    nodes: list[Node]
    results: dict[str, list[Any]]

    def rewrite(self, step: Callable[[Node], Sequence[Any] | None]) -> None:
        """Visit each node in turn. If `step` returns values, they take the place of the node's outputs.

        `step` may first add new nodes by `add`.
        """
        old, self.nodes, replaced = self.nodes, [], {}  # type: ignore[var-annotated]
        for node in old:
            node.args = mapped(lambda leaf: replaced.get(leaf, leaf) if isinstance(leaf, Value) else leaf, node.args)
            if (values := step(node)) is None:
                self.nodes.append(node)
            else:
                replaced.update((before, after) for before, after in zip(node.outputs, values) if before is not None)
        self.results = {name: [replaced.get(value, value) for value in group] for name, group in self.results.items()}

    def add(self, op: Any, outputs: Sequence[Value], line: Line, *args: Any, **kwargs: Any) -> Node:
        self.nodes.append(Node(op, bind(op, args, kwargs), list(outputs), line))
        return self.nodes[-1]

    def needed_for(self, values: Iterable[Any], given: Iterable[Value] = ()) -> list[Node]:
        """The nodes from which `values` follow, once those that are `given` exist."""
        known, wanted, nodes = set(given), set(values) - {None}, []
        for node in reversed(self.nodes):
            if any(value in wanted and value not in known for value in node.outputs):
                nodes.append(node)
                wanted.update(node.inputs)
        return nodes[::-1]

    def all_results(self) -> list[Value]:
        return [value for group in self.results.values() for value in group if value is not None]

    def live_nodes(self) -> list[Node]:
        """Those that a result or a number from the data needs."""
        reads = [node for node in self.nodes if node.read is not None]
        needed = {*self.needed_for([*self.all_results(), *(value for node in reads for value in node.inputs)]), *reads}
        return [node for node in self.nodes if node in needed]

    def users(self) -> dict[Value, list[Node | None]]:
        """The live nodes that read each value. None stands for its use as a result."""
        users: dict[Value, list[Node | None]] = collections.defaultdict(list)
        for node in self.live_nodes():
            for value in node.inputs:
                users[value].append(node)
        for value in self.all_results():
            users[value].append(None)
        return users

    def following(self, sources: Iterable[Value]) -> set[Value]:
        """`sources`, and all that is computed from them."""
        found = set(sources)
        for node in self.nodes:
            if not found.isdisjoint(node.inputs):
                found.update(filter(None, node.outputs))
        return found
