"""What tdgraph needs of torch's private names."""

from __future__ import annotations

import ctypes
import sys
import traceback
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN = (Tensor, torch.nn.Parameter)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation must see every operation."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_batched(tensor: Tensor) -> bool:
    """Whether `tensor` stands for many, as gradients do under `is_grads_batched=True`."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def is_traced(tensor: Tensor) -> bool:
    """Whether a tracer is at work, so that `tensor` may have no memory to read."""
    if torch.compiler.is_compiling() or type(tensor) not in _PLAIN:
        return True
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def is_lazy(tensor: Tensor) -> bool:
    """Whether `tensor` is a negation that was never carried out, or zeros without memory, as some gradients are."""
    return tensor.is_neg() or tensor._is_zerotensor()


def is_plain_eager(tensor: Tensor) -> bool:
    """Whether a dense `tensor` is raw, with no tracer and no transform at work."""
    return not (is_traced(tensor) or is_transformed() or is_lazy(tensor))


def bare_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply` for calls that are not transformed, without the 8 µs that it spends on finding that out."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_raw(tensor: Tensor) -> bool:
    """Whether the bytes at `tensor.data_ptr()` are its values."""
    return (
        type(tensor) in _PLAIN
        and tensor.layout is torch.strided
        and not (tensor.is_conj() or is_lazy(tensor) or tensor.is_quantized or tensor.is_nested)
    )


def version(tensor: Tensor) -> int:
    """A number that grows with each in-place write. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail if the scalar `condition` is false, without waiting for its device."""
    torch._assert_async(condition, message)


def ordinary_tensors() -> AbstractContextManager[object]:
    """Leaves inference mode, for tensors that are cached and may later meet autograd."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


def native_library() -> ctypes.CDLL:
    """torch's extension module, through which the functions of the libraries that it links are found."""
    return ctypes.CDLL(torch._C.__file__)


def parse_to(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None, bool]:
    """The device, the type and `non_blocking`, from the arguments of `Tensor.to`."""
    return torch._C._nn._parse_to(*args, **kwargs)[:3]


def workers_of(loader: Any) -> Any:
    """The iterator that holds a loader's persistent workers, or None. Lightning stops them through it."""
    return loader._iterator


def set_workers_of(loader: Any, iterator: Any) -> None:
    loader._iterator = iterator


def shared_bytes(size: int) -> Tensor:
    """A uint8 tensor in shared memory. `share_memory_()` would allocate it twice, and copy it."""
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(torch.UntypedStorage._new_shared(max(size, 1)))


def assume(condition: Any) -> None:
    """Tell the compiler something of a size that it cannot see."""
    torch._check(condition)


def set_worker_dataset(dataset: Any) -> None:
    """Choose what `get_worker_info().dataset` gives in this worker. torch's own fetching does not read it."""
    object.__setattr__(torch.utils.data.get_worker_info(), "dataset", dataset)


def needs_plain_ops() -> bool:
    """Whether a call must be made of torch's own operations, and read nothing on the host.

    So it is under `torch.jit.trace`, an export or a `torch.func` transform, but not under `torch.compile` alone.
    """
    # The flag is read itself, since some versions of `torch.compile` take `is_exporting()` to be true.
    return torch._C._are_functorch_transforms_active() or torch.compiler._is_exporting_flag or torch.jit.is_tracing()


def is_within_export() -> bool:
    """Whether `torch.export` is at work, also while it only takes its inputs apart."""
    if torch.compiler.is_compiling() or "torch.export._trace" not in sys.modules:
        return bool(torch.compiler._is_exporting_flag)
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "torch.export._trace" for frame, _ in frames)


def unwatched(tensor: Tensor) -> Tensor:
    """A differentiable alias that does not count writes to `tensor`, for a backward pass that needs only its shape."""
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape)


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def base_of(view: Tensor) -> Tensor | None:
    """The tensor that `view` is a view of."""
    return view._base


def has_global_hooks() -> bool:
    hooks = torch.nn.modules.module
    forward = hooks._global_forward_hooks or hooks._global_forward_pre_hooks
    return bool(forward or hooks._global_backward_hooks or hooks._global_backward_pre_hooks)


def calling_module(depth: int) -> Any:
    """The module whose `__call__` is so many frames above the caller, or None."""
    frame = sys._getframe(depth + 1)
    return frame.f_locals.get("self") if frame.f_globals is vars(torch.nn.modules.module) else None
