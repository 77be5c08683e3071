"""`Recorder`: runs plain code on fake tensors, and writes its operator calls into a graph.

Whatever takes a fake tensor out of torch, such as NumPy or a pointer, fails. Each fake tensor has its real value
beside it, so a size that the data gives is a symbol like any other. A write becomes a call that gives the new value,
and the views of that memory are made again when they are next read. So no real tensor is ever written.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from tdgraph.internals import dispatch
from tdgraph.internals.dispatch import FakeTensor, schema
from tdgraph.internals.symbolic import SizeEnv, example, formula
from tdgraph.static import rules  # noqa: F401  (it fills the table)
from tdgraph.static.decompositions import decompose, is_symbolic
from tdgraph.static.errors import CannotReplay, Line, current_line, no_rule
from tdgraph.static.graph import Graph, Node, Value, as_list, bind, call_key, invoke, is_random, is_view, leaves, mapped
from tdgraph.static.padder import SIZED_BY_DATA, rule_for

aten = torch.ops.aten
_SLOT = "_tdgraph_slot"
# The shapes of their results depend on whether a size is 0 or 1, or on how two sizes compare.
_EXACT = frozenset({"squeeze", "diagonal", "topk", "arange", "convolution"})
_METADATA = frozenset({"prim::device", "prim::layout", "is_same_size", "dim", "_has_compatible_shallow_copy_type"})
_OUT_OF_PLACE = {"normal_": "normal_functional", "_index_put_impl_": "index_put"}


@dataclasses.dataclass
class Known:
    """A value of the graph, and what it is in the call that is being recorded."""

    value: Value
    real: Tensor


@dataclasses.dataclass(eq=False)
class Slot:
    """What a fake tensor holds. A view has the slot of its `parent`, and the call that makes it from that."""

    known: Known
    shape: Sequence[Any]
    parent: Slot | None = None
    view: Any = None
    base_tensor: Tensor | None = None  # of a view
    writes: int = 0  # of a base: so far. Of a view: its base's, when `known` was made

    @property
    def base(self) -> Slot:
        return self if self.parent is None else self.parent.base


class Outside(NamedTuple):
    """A tensor that existed before the call: an input, a parameter, a buffer or any other."""

    tensor: Tensor
    value: Value
    fake: Tensor
    leaf: Tensor  # `fake`, or the leaf that it was copied from if `tensor` is none


class Recorder(dispatch.TorchDispatchMode):
    """Within it, each operator call is recorded.

    Attributes:
        inputs: the tensors that were given to `input`.
        captured: by `id`, all others that the code reached.
        constants: the values that the code made from Python's numbers.
        reads: the value of each symbol that was taken from the data.
        wrapping: the indices that had negative entries.
    """

    def __init__(self, is_exact: bool = False) -> None:
        super().__init__()
        self.env = SizeEnv(is_exact, current_line)
        self.fake_mode = dispatch.FakeTensorMode(shape_env=self.env, static_shapes=True)
        self.graph = Graph([], {})
        self.inputs: list[Outside] = []
        self.captured: dict[int, Outside] = {}
        self.constants: dict[Value, Tensor] = {}
        self.reads: dict[Any, Any] = {}
        self.wrapping: set[Value] = set()
        self.failure: CannotReplay | None = None  # kept, since the code may swallow it
        self.first_node = dispatch.next_node_number()
        self._calls: dict[Hashable, Node] = {}
        self._originals: dict[int, Tensor] = {}
        self._slots: weakref.WeakSet[Slot] = weakref.WeakSet()
        self._lines: dict[Any, Line] = {}
        self._numbers: dict[Hashable, Any] = {}

    # Tensors from outside.

    def is_fake(self, tensor: Any) -> bool:
        return isinstance(tensor, FakeTensor) and tensor.fake_mode is self.fake_mode

    def _empty(self, real: Tensor, shape: Sequence[Any], stride: Sequence[int] | None = None) -> Tensor:
        with dispatch.without_modes(), dispatch.without_function_modes(), self.fake_mode, self.env.in_kernel(False):
            if stride is None:
                return torch.empty(shape, dtype=real.dtype, device=real.device)
            return torch.empty_strided(shape, stride, dtype=real.dtype, device=real.device)

    def placeholder(self, real: Tensor, shape: Sequence[Any], stride: Sequence[int] | None = None) -> Tensor:
        """A fake tensor whose value no node makes."""
        if type(real) not in (Tensor, torch.nn.Parameter) or real.layout is not torch.strided or real.is_nested:
            kind = type(real).__name__ if real.layout is torch.strided else "sparse tensor"
            raise CannotReplay(f"uses a {kind}", "Use a plain dense tensor, such as `edge_index.as_tensor()`.")
        fake = self._empty(real, shape, stride)
        with dispatch.without_modes(), dispatch.without_function_modes():
            self._attach(fake, Slot(Known(_value_of(fake), real.detach()), shape))
        return fake

    def input(self, real: Tensor, shape: Sequence[Any]) -> Tensor:
        """The fake tensor for an argument of the call, whose `shape` may be symbolic."""
        fake = leaf = self.placeholder(real, shape).requires_grad_(real.requires_grad)
        value = self.known(leaf).value
        if not real.is_leaf:
            with self, dispatch.symbolic_autograd(), torch.enable_grad():
                fake = leaf.clone()
        self.inputs.append(Outside(real, value, fake, leaf))
        return fake

    def faked(self, tensor: Any) -> Any:
        """A fake tensor in place of a real one, and anything else as it is."""
        if not isinstance(tensor, Tensor) or self.is_fake(tensor):
            return tensor
        if id(tensor) not in self.captured:
            with dispatch.without_function_modes():
                fake = self.placeholder(tensor, tensor.shape, tensor.stride()).requires_grad_(tensor.requires_grad)
            self.captured[id(tensor)] = Outside(tensor, self.known(fake).value, fake, fake)
            self._originals[id(fake)] = tensor
        return self.captured[id(tensor)].fake

    def original(self, result: Any) -> Any:
        """The inverse of `faked`."""
        return self._originals.get(id(result), result)

    def _attach(self, fake: Tensor, slot: Slot) -> None:
        setattr(fake, _SLOT, slot)
        self._slots.add(slot)

    def release(self) -> None:
        """Free the real values now. Autograd's graph holds their fake tensors in cycles."""
        for slot in list(self._slots):
            vars(slot).clear()

    def slot(self, fake: Tensor) -> Slot:
        if not hasattr(fake, _SLOT):
            raise CannotReplay("makes a tensor in a way that torch's dispatcher does not see", "Use torch's functions.")
        return getattr(fake, _SLOT)

    def base(self, fake: Tensor) -> Tensor:
        """The fake tensor whose memory `fake` has."""
        return fake if (found := self.slot(fake).base_tensor) is None else found

    def known(self, fake: Any) -> Any:
        return self._current(self.slot(fake)) if isinstance(fake, Tensor) else fake

    # Nodes.

    def _compute(self, op: Any, args: dict[str, Any]) -> list[Any]:
        """The real results. Their strides may differ from the fake ones, so a view may have to be a copy."""
        reals = mapped(lambda leaf: leaf.real if isinstance(leaf, Known) else example(leaf), args)
        with dispatch.without_modes(), dispatch.no_python_dispatcher(), dispatch.without_autocast(), torch.no_grad():
            if schema(op).name in ("view", "_unsafe_view"):
                return [reals["self"].reshape(reals["size"])]
            if op is dispatch.ASSERT and not reals["self"]:  # on a GPU, the operator itself would end the process
                raise ValueError("a check of its values fails")
            return as_list(invoke(op, reals))

    def _add(self, op: Any, args: dict[str, Any], outputs: list[Any]) -> Node:
        """A call that was made before is not added again. So the backward pass selects by a mask at no cost."""
        frozen = _frozen(args)
        key = object() if is_random(op) else call_key(op, frozen)
        if key not in self._calls:
            self._calls[key] = Node(op, frozen, outputs, self._line())
            self.graph.nodes.append(self._calls[key])
        return self._calls[key]

    def _line(self) -> Line:
        """A call in a backward pass comes from the line that made its autograd node."""
        if (number := dispatch.running_node_number()) in self._lines:
            return self._lines[number]
        line = current_line()
        self._lines.setdefault(dispatch.next_node_number() - 1, line)
        return line

    def _derive(self, op: Any, args: dict[str, Any], like: Value) -> Known:
        return Known(self._add(op, args, [like.like()]).out, self._compute(op, args)[0])

    # Views and writes.

    def _current(self, slot: Slot) -> Known:
        if slot.parent is not None and slot.writes != slot.base.writes:
            op, args = slot.view
            slot.known = self._derive(op, {**args, "self": self._current(slot.parent)}, slot.known.value)
            slot.writes = slot.base.writes
        return slot.known

    def _write(self, slot: Slot, known: Known) -> None:
        if slot.parent is None:
            slot.known, slot.writes = known, slot.writes + 1
            return
        before, (op, args) = self._current(slot.parent), slot.view
        name = schema(op).name
        if name in ("slice", "diagonal"):
            inverse = getattr(aten, f"{name}_scatter").default
            call = inverse, {**bind(inverse, [], {}), **args, "self": before, "src": known}
        elif name == "select":
            shape = list(slot.known.value.shape)
            shape.insert(args["dim"], 1)
            row = self._derive(aten.unsqueeze.default, {"self": known, "dim": args["dim"]}, known.value.like(shape))
            inverse = aten.slice_scatter.default
            call = inverse, bind(inverse, [before, row, args["dim"], args["index"], args["index"] + 1], {})
        elif name == "permute":
            order = [dim % len(slot.shape) for dim in args["dims"]]
            call = op, {"self": known, "dims": [order.index(dim) for dim in range(len(order))]}
        elif name in ("t", "transpose", "detach", "alias"):
            call = op, {**args, "self": known}
        elif name in ("view", "_unsafe_view", "squeeze", "unsqueeze", "expand") and _same_count(slot, slot.parent):
            call = aten.view.default, {"self": known, "size": list(slot.parent.shape)}
        else:
            raise CannotReplay(f"writes to the result of `{name}`", "Write to a clone of it.")
        self._write(slot.parent, self._derive(*call, before.value))
        slot.known, slot.writes = known, slot.base.writes

    def _mutate(self, op: Any, args: dict[str, Any]) -> Any:
        """An operator that writes, as the one that does not, and then a write."""
        signature = schema(op)
        targets = [args[name] for name in signature.written]
        if signature.name in ("squeeze_", "unsqueeze_", "t_", "transpose_"):
            viewed = invoke(_out_of_place(op), args)
            if any(targets[0] is outside.fake for outside in (*self.inputs, *self.captured.values())):
                raise CannotReplay(f"calls `{signature.name}` on a tensor from outside", "Leave out the underscore.")
            with dispatch.without_modes(), self.fake_mode, self.env.in_kernel(True):
                invoke(op, args)
            setattr(targets[0], _SLOT, self.slot(viewed))
            return targets[0]
        if signature.name == "copy_":
            results = [args["src"].to(targets[0].device, copy=True)]
        elif signature.name in ("zero_", "fill_"):
            fill = args.get("value", 0)
            results = [
                fill.to(targets[0].device, copy=True) if isinstance(fill, Tensor) else torch.full_like(targets[0], fill)
            ]
        else:
            other = _out_of_place(op)
            given = {name: args.get(name, default) for name, default in schema(other).defaults.items()}
            if "dtype" in given and "dtype" not in args:  # a factory takes these from `out`
                given.update({name: getattr(targets[0], name) for name in ("dtype", "device") if name in given})
            results = as_list(invoke(other, given))
        for target, result in zip(targets, results):
            if not isinstance(target, Tensor) or (signature.written != ("self",) and target.shape != result.shape):
                raise no_rule(f"{op}, which resizes its `out`")
            while result.dim() > target.dim():
                result = result.squeeze(0)
            self._write(self.slot(target), self.known(result.to(target.dtype).expand(target.shape)))
        return targets[0] if len(targets) == 1 else tuple(targets)

    # Numbers from the data.

    def _read(self, op: Any, args: dict[str, Any], number: Any) -> tuple[Any, Any]:
        """What the code gets for a number from the data, and its symbol."""
        key = call_key(op, _frozen(args))
        if key not in self._numbers or is_random(op):
            if isinstance(number, complex) or not math.isfinite(number):
                raise ValueError(f"it reads the number {number} from a tensor")
            varies = isinstance(number, float) or (type(number) is int and number >= 0)
            symbolic = self.env.symbol(number if varies else float(number))
            self.reads[symbol := formula(symbolic)] = number
            if not varies:
                self.env.assumed[sympy.Eq(symbol, int(number))] = current_line()
            self._numbers[key] = symbolic if varies else number, symbol
        return self._numbers[key]

    # The dispatcher's entry.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := schema(op).name) in _METADATA or "sym_" in name or op.namespace == "profiler":
            return op(*args, **kwargs or {})
        if name in ("size", "stride", "numel", "storage_offset"):  # C++ that knows no symbols asks
            found = getattr(args[0], name)()
            return list(map(int, found)) if isinstance(found, tuple) else int(found)
        profile = sys.getprofile()  # which watches the user's code, and would make torch's several times as slow
        sys.setprofile(None)
        try:
            with dispatch.without_function_modes():
                return self._dispatch(op, bind(op, args, kwargs or {}))
        except CannotReplay as error:
            error.line = error.line or self._line()
            self.failure = self.failure or error
            raise
        finally:
            sys.setprofile(profile)

    def _dispatch(self, op: Any, given: dict[str, Any]) -> Any:
        signature = schema(op)
        if signature.name in ("lift_fresh", "lift_fresh_copy") and not self.is_fake(given["self"]):
            with dispatch.without_modes():
                real = given["self"].clone()  # it may share the memory of a NumPy array
            fake = self.placeholder(real, real.shape)
            self.constants[self.known(fake).value] = real
            return fake
        if given.get("generator") is not None:
            raise CannotReplay("draws from a generator of its own", "Leave out `generator`.")
        args = mapped(self.faked, given)
        with self:
            if signature.written and not dispatch.is_composite(op):
                result = self._mutate(op, args)
                return given[signature.written[0]] if len(signature.written) == 1 else result
            if (result := decompose(op, args, rule_for(op) is not None)) is not NotImplemented:
                return result
        if "sparse" in signature.name or args.get("layout") not in (None, torch.strided):
            raise CannotReplay("uses sparse tensors", "Use `edge_index` with `scatter`, or a dense matrix.")
        if rule_for(op) is None:
            raise no_rule(str(op))
        return self._record(op, args)

    def _record(self, op: Any, args: dict[str, Any]) -> Any:
        name, known = schema(op).name, mapped(self.known, args)
        reals, symbol = self._compute(op, known), None
        if op is dispatch.READ_NUMBER:
            number, symbol = self._read(op, known, reals[0])
            self._add(op, known, []).read = symbol
            return number
        if (dim := SIZED_BY_DATA.get(name)) is not None:
            size, symbol = self._read(op, known, reals[0].shape[dim])
            fakes = [self._empty(real, [*real.shape[:dim], size, *real.shape[dim + 1 :]]) for real in reals]
            result = fakes[0] if schema(op).is_single else fakes
        elif schema(op).is_single and not is_view(op) and not any(map(_is_symbolic, leaves(args))):
            result = self._empty(reals[0], reals[0].shape, reals[0].stride())
        else:
            with dispatch.without_modes(), self.fake_mode, self.env.in_kernel(name in _EXACT):
                result = _sliced(**args) if name == "slice" else invoke(op, args)
        fakes = as_list(result)
        outputs = [
            _value_of(fake) if isinstance(fake, Tensor) and real is not None else None
            for fake, real in zip(fakes, reals)
        ]
        node = self._add(op, known, outputs)
        node.read = symbol
        for index in filter(None, known["indices"]) if name in ("index", "index_put") else ():
            with dispatch.without_modes():
                self.wrapping.update([index.value] if (index.real < 0).any() else [])
        for fake, value, real in zip(fakes, node.outputs, reals):
            if value is None:
                continue
            if list(map(example, fake.shape)) != list(real.shape):
                raise ValueError(f"{op} gives another shape for symbolic sizes")
            value.dtype = real.dtype  # where torch's two answers differ
            slot = Slot(Known(value, real), fake.shape)
            if is_view(op):
                slot.parent, slot.view = self.slot(args["self"]), (op, {**args, "self": None})
                slot.writes, slot.base_tensor = slot.base.writes, self.base(args["self"])
            self._attach(fake, slot)
        return result


def _value_of(fake: Tensor) -> Value:
    return Value(tuple(map(formula, fake.shape)), fake.dtype, fake.fake_device)  # type: ignore[attr-defined]


def _sliced(self: Tensor, dim: int, start: Any, end: Any, step: int) -> Tensor:
    """The bounds are within the size by now. torch's own would compare them again, and assume more than it needs."""
    shape, stride = list(self.shape), list(self.stride())
    shape[dim], stride[dim] = (end - start + step - 1) // step, stride[dim] * step
    return aten.as_strided.default(self, shape, stride, self.storage_offset() + start * self.stride(dim))


def _is_symbolic(argument: Any) -> bool:
    return is_symbolic(*argument.shape) if isinstance(argument, Tensor) else is_symbolic(argument)


def _frozen(args: dict[str, Any]) -> dict[str, Any]:
    return mapped(lambda leaf: leaf.value if isinstance(leaf, Known) else formula(leaf), args)


def _same_count(first: Slot, second: Slot) -> bool:
    return bool(math.prod(first.shape) == math.prod(second.shape))


@functools.cache
def _out_of_place(op: Any) -> Any:
    """The operator that returns what `op` writes."""
    signature, kinds = schema(op), dispatch.argument_types(op)
    is_in_place = signature.written == ("self",)
    name = _OUT_OF_PLACE.get(
        signature.name,
        signature.name.replace("__i", "__") if "__" in signature.name else signature.name.removesuffix("_"),
    )
    wanted = [kind for key, kind in kinds.items() if is_in_place or key not in signature.written]
    packet = getattr(aten, name, None) if op.namespace == "aten" else None
    options = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    for other in sorted(options, key=lambda other: len(schema(other).defaults)):
        offered = list(dispatch.argument_types(other).values())
        is_same = (
            offered == wanted
            or signature.name == "_index_put_impl_"
            or (not is_in_place and offered[: len(wanted)] == wanted)
        )
        if is_same and not schema(other).written:
            return other
    raise no_rule(str(op))
