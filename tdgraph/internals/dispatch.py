"""What recording and replay need of torch's dispatcher, of fake tensors and of autograd."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dispatch.python import no_python_dispatcher as no_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

# Private operators that rules and decompositions name.
READ_NUMBER = torch.ops.aten._local_scalar_dense.default
ASSERT = torch.ops.aten._assert_async.default
ADD_TO_ALL = torch.ops.aten._foreach_add.Scalar
INDEX_TO_OFFSETS = torch._convert_indices_from_coo_to_csr
SEGMENT_REDUCE, WEIGHT_NORM = torch._segment_reduce, torch._weight_norm
BATCH_NORM_IN_EVAL = torch.ops.aten._native_batch_norm_legit_no_training.default

without_modes = _disable_current_modes
without_autocast = torch._C._DisableAutocast
without_function_modes = torch._C.DisableTorchFunction
copy_all = torch._foreach_copy_
multiply_all = torch._foreach_mul


class Schema(NamedTuple):
    """An operator's arguments by name: all with their defaults, the positional ones, and those that it writes."""

    name: str
    defaults: dict[str, Any]
    positional: tuple[str, ...]
    written: tuple[str, ...]
    optional: frozenset[str]
    is_single: bool  # it returns one tensor, and no tuple or list


@functools.cache
def schema(op: Any) -> Schema:
    arguments, returns = op._schema.arguments, op._schema.returns
    return Schema(
        op._schema.name.removeprefix("aten::"),
        {argument.name: argument.default_value if argument.has_default_value() else None for argument in arguments},
        tuple(argument.name for argument in arguments if not argument.kwarg_only),
        tuple(argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write),
        frozenset(argument.name for argument in arguments if argument.has_default_value()),
        len(returns) == 1 and str(returns[0].type) == "Tensor",
    )


def argument_types(op: Any) -> dict[str, str]:
    return {argument.name: str(argument.type) for argument in op._schema.arguments}


def bare_call(op: Any) -> Callable[..., Any]:
    """`op` without the Python frame around it."""
    return op._op


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether torch itself carries `op` out by other operators."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return op._can_decompose() and not has_kernel(op.name(), "CPU")


def decomposition(op: Any) -> Callable[..., Any] | None:
    """A function that gives the result of `op` by other operators."""
    return op.impl_aten if op.namespace == "prims" else decomposition_table.get(op)


@contextlib.contextmanager
def symbolic_autograd() -> Iterator[None]:
    """Composite operators and autograd keep sizes symbolic, in this thread, and repeat views without strides."""
    with (
        enable_python_dispatcher(),
        torch.autograd._force_original_view_tracking(True),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread makes."""
    return torch.autograd._get_sequence_nr()


def running_node_number() -> int | None:
    """That of the node whose backward pass this thread is in."""
    return None if (node := torch._C._current_autograd_node()) is None else node._sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def frees_tensors(node: Any) -> bool:
    """Whether a second backward pass through an autograd node is an error, since the first freed what it saved."""
    return any(name.startswith("_raw_saved_") for name in dir(type(node)))


@contextlib.contextmanager
def without_hooks(leaves: Sequence[Tensor]) -> Iterator[None]:
    """The gradient hooks of these tensors do not run."""
    kept = [(leaf._backward_hooks, dict(leaf._backward_hooks)) for leaf in leaves if leaf._backward_hooks]
    try:
        for hooks, _ in kept:
            hooks.clear()
        yield
    finally:
        for hooks, entries in kept:
            hooks.update(entries)


def count_gradient_hooks(tensor: Tensor) -> int:
    return len(tensor._backward_hooks or ()) + tensor.retains_grad


def after_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_running_other_tracer() -> bool:
    """Whether torch.compile, an export, `torch.jit.trace` or `torch.func` must see the plain model."""
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )


backward_pass_number = torch._C._current_graph_task_id  # -1 outside a backward pass
retains_graph = torch._C._autograd._get_current_graph_task_keep_graph
is_full_backward = torch.autograd._is_checkpoint_valid  # not `autograd.grad`, and with no `inputs`


def has_function_mode() -> bool:
    """Whether a mode may change what torch's functions do, other than by a default device."""
    count = torch._C._len_torch_function_stack()
    return bool(count) and any(type(torch._C._get_function_stack_at(at)) is not DeviceContext for at in range(count))


def global_settings() -> tuple[Any, ...]:
    """The switches of torch that a recording or a CUDA graph freezes."""
    return (
        torch.get_default_dtype(),
        torch.get_default_device() if torch._C._len_torch_function_stack() else None,
        torch._C._get_deterministic_algorithms(),
        torch._C._get_fp32_precision_getter("cuda", "matmul"),
        torch._C._get_fp32_precision_getter("cuda", "conv"),
    )


def may_be_recomputed() -> bool:
    """Whether this call is under a checkpoint of either kind, or is being repeated by one."""
    return (
        torch._C._current_graph_task_id() != -1
        or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())  # within a Function's forward
    )


@contextlib.contextmanager
def own_cublas_workspace() -> Iterator[None]:
    """A graph that is captured within this gets a workspace in its own pool. Any other may be freed while it lives."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def borrowed(tensor: Tensor) -> Tensor:
    """A tensor on the same memory that does not keep it allocated."""
    storage = tensor.untyped_storage()
    unowned = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(unowned, tensor.storage_offset(), tensor.shape, tensor.stride())
