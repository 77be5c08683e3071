"""`Padder`: what a padding rule works with, and the table of rules.

Each size that varies has a capacity. A tensor has its real rows first along every dimension, and the rest, its
padding, may hold anything, NaN too. A rule takes one recorded call, and computes its result on such tensors, so that
no padding reaches a real entry. It writes to no tensor, reads nothing on the host, and is safe on any values.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from tdgraph.internals.dispatch import schema
from tdgraph.internals.torch import base_of
from tdgraph.ops.padded_index import padded_index
from tdgraph.static import sizes
from tdgraph.static.errors import CannotReplay, no_rule
from tdgraph.static.graph import Node, Size, Value, as_list, invoke, is_view, mapped, varies

Rule = Callable[["Padder", Node], Any]
RULES: dict[str, Rule] = {}
SIZED_BY_DATA: dict[str, int] = {}  # the dimension of an operator's results whose size the data gives

_SHAPE_ARGUMENTS = ("size", "input_sizes", "n", "m", "N", "rows", "num_weights")
_PERMUTATIONS = ("t", "transpose", "permute", "unsqueeze", "squeeze")


def rule(names: str, sized_by_data: int | None = None) -> Callable[[Rule], Rule]:
    """Registers a rule for all overloads of the operators `names`, such as "sum tdgraph::segment_reduce"."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        if sized_by_data is not None:
            SIZED_BY_DATA.update(dict.fromkeys(names.split(), sized_by_data))
        return function

    return register


def rule_for(op: Any) -> Rule | None:
    is_pointwise = op.namespace == "aten" and torch.Tag.pointwise in op.tags
    return RULES.get(schema(op).name, RULES["add"] if is_pointwise else None)


def _memo(method: Callable[..., Any]) -> Any:
    """The same request gives the same tensor, so each mask, count and index is made once."""

    @functools.wraps(method)
    def call(self: Padder, *args: Any) -> Any:
        if (key := (method, *args)) not in self.memo:
            self.memo[key] = method(self, *args)
        return self.memo[key]

    return call


class Padder:
    """Runs recorded calls at capacity. `pad[value]` is the padded tensor of a recorded value.

    Args:
        capacities: of each symbol, which stays below it.
        equal: sizes that take the capacity of another.
        host_count: gives the 0-d tensor for a formula that the host knows before a call, or None.

    Attributes:
        reads: the numbers that were taken from the data, by their symbols.
        faults: tensors that are not all zero if the plain call would have raised an error.
        guards: conditions on sizes that the rules rely on.
        zeroed: the values whose padding is known to be zero.
        live: by `id`, the tensors that the user may write between the two passes, so that a copy must be one.
    """

    def __init__(
        self,
        capacities: Mapping[Any, int],
        equal: Mapping[Size, Size],
        device: torch.device,
        host_count: Callable[[Any], Tensor | None],
    ) -> None:
        self.capacities, self.equal, self.device, self._host_count = capacities, equal, device, host_count
        self.tensors: dict[Value, Tensor] = {}
        self.reads: dict[Any, Tensor] = {}
        self.faults: list[Tensor] = []
        self.guards: dict[Any, None] = {}
        self.zeroed: set[Value] = set()
        self.live: dict[int, Tensor] = {}
        self.memo: dict[Any, Any] = {}
        self._filled: dict[Value, dict[Any, Tensor]] = {}

    def __getitem__(self, value: Any) -> Any:
        return None if value is None else self.tensors[value]

    def apply(self, node: Node) -> None:
        try:
            results = as_list(rule_for(node.op)(self, node))  # type: ignore[misc]
        except CannotReplay as error:
            error.line = node.line
            raise
        for value, tensor in zip(node.outputs, results):
            if value is not None:
                tensor = self.fit(tensor, value.shape).to(value.dtype)
                is_alias = not is_view(node.op) and (id(tensor) in self.live or id(base_of(tensor)) in self.live)
                self.tensors[value] = tensor.clone() if is_alias else tensor

    def forget(self, value: Value) -> None:
        self.tensors.pop(value, None)
        self._filled.pop(value, None)

    # Sizes.

    @_memo
    def capacity(self, size: Size) -> int:
        if isinstance(size, sizes.Grid):
            return math.prod(map(self.capacity, size.args))
        size = sizes.normal(size)
        self.require(size >= 0)
        return max(sizes.bounds(self.equal.get(size, size), self.capacities)[1], 0)

    def shape(self, shape: Sequence[Size]) -> list[int]:
        return [self.capacity(size) for size in shape]

    def count(self, number: Any) -> Any:
        """The real value of a formula as a 0-d tensor, or a Python number if it is constant."""
        number = sizes.normal(number) if varies(number) else number
        return self._computed(number) if varies(number) else number

    @_memo
    def _computed(self, number: Any) -> Tensor:
        if number in self.reads:
            return self.reads[number]
        if (known := self._host_count(number)) is not None:
            return known
        if (compute := sizes.ON_DEVICE.get(type(number).__name__)) is None:
            raise no_rule(f"a function with the number {number}")
        parts = [self.count(part) for part in number.args]
        if not number.is_integer:  # or an integer times a Python float would be rounded to float32
            parts = [part.double() if isinstance(part, Tensor) else part for part in parts]
        return compute(*sorted(parts, key=torch.is_tensor) if number.is_Add or number.is_Mul else parts)

    @_memo
    def count_tensor(self, size: Size) -> Tensor:
        """`count`, as a tensor also if it is constant."""
        return self.count(size) if varies(size) else torch.full((), size, device=self.device)

    def constant(self, numbers: list[int]) -> Tensor:
        return self._constant(tuple(numbers))

    @_memo
    def _constant(self, numbers: tuple[int, ...]) -> Tensor:
        return torch.stack([torch.full((), number, device=self.device) for number in numbers])

    def has_spare_row(self, size: Size) -> bool:
        return sizes.has_spare_row(self.equal.get(size, size))

    def require(self, condition: Any) -> None:
        """A call is replayed only if this condition on its sizes holds."""
        if varies(condition) and condition.free_symbols:
            self.guards[condition] = None
        elif not condition:
            raise CannotReplay("makes a call whose sizes do not fit", "Check the shapes at this line.")

    def require_equal(self, first: Size, second: Size) -> None:
        if first != second:
            self.require(sympy.Eq(first, second))

    def require_fixed(self, node: Node, value: Value, dims: Iterable[int]) -> None:
        """For a rule that is right only if these dimensions have no padding."""
        for dim in dims:
            if value.shape and varies(value.shape[dim]):
                raise no_rule(f"{node.name} along a dimension whose size varies")

    def fit(self, tensor: Tensor, shape: Sequence[Size]) -> Tensor:
        """`tensor` at the capacities of `shape`, by cutting or adding padding. The two are aligned at their ends."""
        for dim in range(-min(tensor.dim(), len(shape)), 0):
            if (lacking := self.capacity(shape[dim]) - tensor.shape[dim]) < 0:
                tensor = tensor.narrow(dim, 0, self.capacity(shape[dim]))
            elif lacking and (varies(shape[dim]) or tensor.shape[dim] != 1):
                tensor = extended(tensor, dim, lacking)
        return tensor

    # Masks.

    @_memo
    def positions(self, size: Size) -> Tensor:
        """[capacity]"""
        return torch.arange(self.capacity(size), device=self.device)

    @_memo
    def is_padding(self, size: Size) -> Tensor:
        """bool [capacity]"""
        if isinstance(size, sizes.Grid):
            shape = tuple(map(sizes.normal, size.args))
            return self.padding_of(shape).expand(self.shape(shape)).reshape(-1)
        return self.positions(size) >= self.count(size)

    @_memo
    def padding_of(self, shape: tuple[Size, ...]) -> Tensor | None:
        """True for the padding, and broadcastable to `shape`. None if there is none."""
        masks = [along(self.is_padding(size), dim, len(shape)) for dim, size in enumerate(shape) if varies(size)]
        return functools.reduce(operator.or_, masks) if masks else None

    def filled(self, value: Value, fill: float, dims: Iterable[int] | None = None) -> Tensor:
        """The tensor with `fill` in its padding, if any of `dims` has some. An infinity means a dtype's extreme."""
        if not any(varies(value.shape[dim]) for dim in (range(len(value.shape)) if dims is None else dims)):
            return self[value]
        if fill == 0 and value in self.zeroed:
            return self[value]
        if (node := value.made_by(*_PERMUTATIONS)) and node["self"] in self.tensors:  # share the source's
            return self.run(node, self=self.filled(node["self"], fill))
        known = self._filled.setdefault(value, {})
        if fill not in known:
            known[fill] = self[value].masked_fill(self.padding_of(value.shape), as_dtype(fill, value.dtype))
        return known[fill]

    def index(self, value: Value, size: Size, rows: int | None = None, wraps: bool = False) -> Tensor:
        """An index into `size` that is safe to use. A real entry outside that size is a fault.

        Its padding is spread over the padding of the `rows` rows that it points into, the capacity by default. If
        there is none, it points to real rows.

        Args:
            wraps: a negative entry counts from the end.
        """
        rows = self.capacity(size) if rows is None else rows
        node = value.made_by("expand", *_PERMUTATIONS)
        if node and node["self"] in self.tensors and len(value.padded_dims) == len(node["self"].padded_dims):
            return self.run(node, self=self.index(node["self"], size, rows, wraps))
        strict = self._checked.__wrapped__, value, size, rows, False  # type: ignore[attr-defined]
        return self._checked(value, size, rows, wraps and strict not in self.memo)

    @_memo
    def _checked(self, value: Value, size: Size, rows: int, wraps: bool) -> Tensor:
        if not rows:
            raise no_rule("an indexing function on a tensor without rows")
        padding = self.padding_of(value.shape)
        padding = None if padding is None else padding.expand(self[value].shape)
        index, fault = padded_index(self[value], padding, self.count_tensor(size), rows, wraps)
        self.faults.append(fault)
        return index

    def check(self, is_bad: Tensor, shape: tuple[Size, ...]) -> None:
        """The plain call raises an error if a real entry of `is_bad` is true."""
        padding = self.padding_of(shape)
        is_bad = is_bad if padding is None else is_bad > padding
        self.faults.append(is_bad.any() if is_bad.dim() else is_bad)

    # Calls.

    def run(pad, node: Node, /, **replaced: Any) -> Any:
        """The recorded call on padded tensors and capacities, with some arguments replaced."""
        args = {name: argument for name, argument in node.args.items() if name not in replaced}
        for name, argument in args.items():
            if name not in _SHAPE_ARGUMENTS and any(map(varies, as_list(argument))):
                raise no_rule(f"{node.name} with a {name} that varies")
        args = mapped(pad._at_capacity, args)
        if "device" in args:
            args.update(device=pad.device, pin_memory=None)
        return invoke(node.op, {name: replaced[name] if name in replaced else args[name] for name in node.args})

    def _at_capacity(self, leaf: Any) -> Any:
        return self[leaf] if isinstance(leaf, Value) else self.capacity(leaf) if varies(leaf) else leaf


def along(vector: Tensor, dim: int, dims: int) -> Tensor:
    """A vector that lies along `dim` of a tensor with `dims` dimensions."""
    return vector if dims == 1 else vector.view([-1 if at == dim % dims else 1 for at in range(dims)])


def extended(tensor: Tensor, dim: int, rows: int) -> Tensor:
    """With so many more rows of zeros along `dim`."""
    return torch.constant_pad_nd(tensor, [0, 0] * (tensor.dim() - 1 - dim % tensor.dim()) + [0, rows])


def as_dtype(fill: float, dtype: torch.dtype) -> Any:
    if dtype.is_floating_point or dtype.is_complex or math.isfinite(fill):
        return fill
    is_high = not fill < 0  # NaN sorts last
    return is_high if dtype is torch.bool else torch.iinfo(dtype).max if is_high else torch.iinfo(dtype).min
