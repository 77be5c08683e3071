"""Operators that make a tensor from nothing but its shape. All constant ones are recorded as `full`."""

from __future__ import annotations

import torch
from torch import Tensor

from tdgraph.static.graph import Node, varies
from tdgraph.static.padder import Padder, rule


@rule("full")
def full(pad: Padder, node: Node) -> Tensor:
    if varies(node["fill_value"]):
        return pad.count(node["fill_value"]).to(node.out.dtype).expand(pad.shape(node.out.shape))
    return pad.run(node, dtype=node.out.dtype)


@rule("eye linspace logspace rand randn rand_like randn_like uniform normal_functional exponential")
def at_capacity(pad: Padder, node: Node) -> Tensor:
    return pad.run(node)


@rule("randint randint_like")
def randint(pad: Padder, node: Node) -> Tensor:
    low, high = node.args.get("low", 0), node["high"]
    if not (varies(low) or varies(high)):
        return pad.run(node)
    pad.require(high > low)
    draws = torch.randint(1 << 62, pad.shape(node.out.shape), device=pad.device)
    return draws % pad.count_tensor(high - low).clamp(min=1) + pad.count(low)


@rule("randperm")
def randperm(pad: Padder, node: Node) -> Tensor:
    size = node.out.shape[0]
    keys = torch.randint(1 << 62, (pad.capacity(size),), device=pad.device)
    return keys.masked_fill(pad.is_padding(size), 1 << 62).argsort()


@rule("arange")
def arange(pad: Padder, node: Node) -> Tensor:
    start, step, numbers = node.args.get("start", 0), node.args.get("step", 1), pad.positions(node.out.shape[0])
    numbers = numbers.double() if node.out.dtype.is_floating_point else numbers
    numbers = numbers if step == 1 else numbers * pad.count(step)
    return numbers if start == 0 else numbers + pad.count(start)
