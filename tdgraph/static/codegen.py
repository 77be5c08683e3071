"""From a static graph to a Python function, which frees each tensor after its last use."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tdgraph.internals.dispatch import bare_call, schema
from tdgraph.static.graph import Node, Value, unbind
from tdgraph.static.passes import in_place_operators


def as_function(
    nodes: Sequence[Node],
    arguments: Sequence[Value],
    results: Sequence[Value],
    constants: Mapping[Value, Tensor],
    in_place: bool,
) -> Callable[..., list[Tensor]]:
    """A function from the tensors of `arguments` to a list of those of `results`.

    Args:
        in_place: reuse memory, and skip Python's wrappers of the operators. A compiler wants neither.
    """
    scope: dict[str, Any] = {"__name__": __name__}
    names: dict[Any, str] = collections.defaultdict(lambda: f"v{len(names)}")

    def outer(thing: Any) -> str:
        scope[name := f"c{len(scope)}"] = thing
        return name

    def source(leaf: Any) -> str:
        if isinstance(leaf, Value):
            return outer(constants[leaf]) if leaf in constants else names[leaf]
        if isinstance(leaf, (list, tuple)):
            return f"[{', '.join(map(source, leaf))}]"
        return repr(leaf) if leaf is None or isinstance(leaf, (int, str)) else outer(leaf)

    lines = [f"def run({', '.join(map(source, arguments))}):"]
    last = {value: node for node in nodes for value in (*filter(None, node.outputs), *node.inputs)}
    freed: dict[Node, list[Value]] = collections.defaultdict(list)
    kept = {*results, *constants}
    for value, node in last.items():
        freed[node] += [] if value in kept else [value]
    operators = in_place_operators(nodes, results) if in_place else {}
    for node in nodes:
        op, (positional, named) = operators.get(node, node.op), unbind(node.op, node.args)
        if node.name in ("view", "_unsafe_view"):  # a pass may have changed the strides
            op = torch.ops.aten.reshape.default
        given = [*map(source, positional), *(f"{name}={source(leaf)}" for name, leaf in named.items())]
        targets = ", ".join(names[value] if value else "_" for value in node.outputs)
        targets += "" if schema(node.op).is_single else ","
        lines.append(f"    {targets} = {outer(bare_call(op) if in_place else op)}({', '.join(given)})")
        lines += [f"    del {', '.join(map(source, freed[node]))}"] if freed[node] else []
    lines.append(f"    return {source(results)}")
    exec(compile("\n".join(lines), "<tdgraph static graph>", "exec"), scope)
    return scope.pop("run")
