"""Operators that treat each entry by itself, so that padding stays padding."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tdgraph.static.errors import no_rule
from tdgraph.static.graph import Node, Value, invoke, mapped, varies
from tdgraph.static.padder import Padder, rule


def operands(pad: Padder, node: Node) -> dict[str, Any]:
    """The arguments: tensors at the result's capacities, and sizes that are used as numbers on the device."""

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, Value):
            return pad.count(leaf) if varies(leaf) else leaf
        aligned = zip(leaf.shape[::-1], node.out.shape[::-1])
        return pad.fit(pad[leaf], [1 if size == 1 else wanted for size, wanted in aligned][::-1])

    return mapped(convert, node.args)


def _call(node: Node, args: dict[str, Any]) -> Any:
    if not (numbers := [name for name, argument in node.args.items() if varies(argument)]):
        return invoke(node.op, args)
    # A number has become a tensor, which needs another overload.
    if node.name == "rsub":
        return args["other"] - args["self"] * args["alpha"]
    if node.name == "clamp":
        low = args["self"] if args["min"] is None else args["self"].clamp(min=args["min"])
        return low if args["max"] is None else low.clamp(max=args["max"])
    if not set(numbers) <= {"self", "other", "exponent", "min", "max"} or not hasattr(torch, node.name):
        raise no_rule(f"{node.name} with a {numbers[0]} that varies")
    first, second, *rest = args.values()
    return getattr(torch, node.name)(first, second, **dict(zip(list(args)[2:], rest)))


# Every operator that torch tags as pointwise takes this rule too.
@rule("""add where leaky_relu leaky_relu_backward elu elu_backward softplus softplus_backward
    gelu gelu_backward hardtanh hardtanh_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward
    mish mish_backward threshold native_dropout
    native_dropout_backward _prelu_kernel""")
def pointwise(pad: Padder, node: Node) -> Any:
    return _call(node, operands(pad, node))


@rule("masked_fill")
def masked_fill(pad: Padder, node: Node) -> Tensor:
    args = operands(pad, node)
    if isinstance(args["value"], Tensor):  # which `masked_fill` would read on the host
        return torch.where(args["mask"], args["value"].to(node.out.dtype), args["self"])
    return invoke(node.op, args)


@rule("div floor_divide remainder fmod")
def divide(pad: Padder, node: Node) -> Tensor:
    """A CPU traps when an integer is divided by 0, or the least one by -1."""
    args = operands(pad, node)
    if not (node.out.dtype.is_floating_point or node.out.dtype.is_complex) and isinstance(args["other"], Tensor):
        is_zero = args["other"] == 0
        pad.check(is_zero.expand(pad.shape(node.out.shape)), node.out.shape)
        is_least = args["self"] == torch.iinfo(node.out.dtype).min
        args["other"] = torch.where(is_zero | (is_least & (args["other"] == -1)), 1, args["other"])
    return _call(node, args)


@rule("bernoulli")
def bernoulli(pad: Padder, node: Node) -> Tensor:
    if not isinstance(chance := node.args.get("p", node["self"]), Value):
        return pad.run(node)
    pad.check(~((pad[chance] >= 0) & (pad[chance] <= 1)), chance.shape)
    return torch.rand(pad.shape(node.out.shape), device=pad.device) < pad[chance]


@rule("_to_copy")
def cast(pad: Padder, node: Node) -> Tensor:
    """A static graph is all on one device."""
    return pad[node["self"]].to(node.out.dtype)


@rule("detach alias clone tril triu")
def same_rows(pad: Padder, node: Node) -> Tensor:
    return pad.run(node)


@rule("_assert_async")
def assertion(pad: Padder, node: Node) -> None:
    pad.check(pad[node["self"]] == 0, node["self"].shape)
