"""What `fuse` makes of `BatchNorm1d`, and of the containers that are known to apply a ReLU right after one.

Only an eager call in training on the CPU takes the kernel. On a GPU small graphs wait for the host, which Triton's
launches from Python would burden further, so there the kernel serves captured graphs alone.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import has_torch_function
from torch_geometric import nn as pyg

from tdgraph import kernels
from tdgraph.internals.torch import has_global_hooks, has_hooks, is_plain_eager, is_raw
from tdgraph.ops.batch_norm import eager_batch_norm

LEAST_VALUES = 1 << 17  # of an input; below this, autograd in Python costs more than the kernel saves
_TORCH_BATCH_NORM = F.batch_norm


class _Swapped:
    """The first base of a class that stands in for its last."""

    def __prepare_scriptable__(self) -> Any:
        self.__class__ = type(self).__bases__[-1]  # TorchScript cannot compile the fused `forward`
        return self


class BatchNorm1d(_Swapped, torch.nn.BatchNorm1d):
    """torch's `BatchNorm1d`, on tdgraph's kernel."""

    def forward(self, input: Tensor) -> Tensor:
        tracer: Any = input.tracer if isinstance(input, Proxy) else None
        if hasattr(tracer, "path_of_module") and tracer.root is not self:  # torch.fx keeps only torch's own whole
            return tracer.create_proxy("call_module", tracer.path_of_module(self), (input,), {})
        out = _on_kernel(self, input, relu=False)
        return super().forward(input) if out is None else out


def _is_eager(x: Any) -> bool:
    """Whether no tracer, mode or replaced function waits to see a call of `F.batch_norm` on `x`."""
    return is_plain_eager(x) and x.is_cpu and not has_torch_function((x,)) and F.batch_norm is _TORCH_BATCH_NORM


def _is_readable(vector: Tensor) -> bool:
    return is_raw(vector) and vector.is_cpu and vector.is_contiguous()


def _on_kernel(norm: Any, x: Any, relu: bool) -> Tensor | None:
    """None, with nothing changed, if torch must do it. That includes every call for which torch raises."""
    if not (norm.training and _is_eager(x) and type(norm) is BatchNorm1d and is_raw(x)):
        return None
    if x.dim() != 2 or x.shape[0] < 2 or x.numel() < LEAST_VALUES or x.dtype not in (torch.float32, torch.float64):
        return None
    momentum, eps, tracks = norm.momentum, norm.eps, norm.track_running_stats
    if not isinstance(momentum, (float, int)) or type(eps) is not float or eps <= 0:
        return None
    running = (norm.running_mean, norm.running_var) if tracks else (None, None)
    vectors, row = (*running, norm.weight, norm.bias), x.shape[1:]
    for vector in vectors:
        if vector is not None and not (_is_readable(vector) and vector.dtype is x.dtype and vector.shape == row):
            return None
    if (running[0] is None) != (running[1] is None) or kernels.backend_for(x) != "numba":
        return None
    if tracks and (batches := norm.num_batches_tracked) is not None:
        batches.add_(1)
    return eager_batch_norm(x, *vectors, float(momentum), eps, relu)


def _may_skip(module: torch.nn.Module) -> bool:
    """Whether a call of `module` is its class's `forward` and nothing else."""
    return not (has_hooks(module) or has_global_hooks()) and "forward" not in vars(module)


def _is_relu(activation: Any) -> bool:
    return type(activation) is torch.nn.ReLU or activation is F.relu or activation is torch.relu


def _inner(norm: Any) -> Any:
    return norm.module if type(norm) is pyg.BatchNorm else norm


def _is_pair(norm: Any, activation: Any) -> bool:
    return _is_relu(activation) and type(_inner(norm)) is BatchNorm1d


def _norm_and_activation(norm: Any, activation: Any, x: Any) -> Any:
    """`activation(norm(x))`, in one kernel if nothing could tell."""
    if type(x) is Tensor and x.numel() >= LEAST_VALUES and _is_pair(norm, activation):
        modules = {module for module in (norm, _inner(norm), activation) if isinstance(module, torch.nn.Module)}
        if all(map(_may_skip, modules)) and (out := _on_kernel(_inner(norm), x, relu=True)) is not None:
            return out
    return activation(norm(x))


class Sequential(_Swapped, torch.nn.Sequential):
    """torch's `Sequential`, in which a batch norm takes in the ReLU after it."""

    def forward(self, input: Any) -> Any:
        if not (self.training and _is_eager(input)):
            return super().forward(input)
        modules = list(self)[::-1]
        while modules:
            module = modules.pop()
            if modules and _is_pair(module, modules[-1]):
                input = _norm_and_activation(module, modules.pop(), input)
            else:
                input = module(input)
        return input


def _with_fused_relu(plain: Any) -> Callable[..., Any]:
    """For a model of PyG's that applies `act` after each of its `norms`. PyG's own code runs, on a view of it."""

    @functools.wraps(plain.forward)  # torch.fx and PyG read the signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self.training and _is_eager(args[0] if args else kwargs.get("x")) and _has_pairs(self)):
            return plain.forward(self, *args, **kwargs)
        view, activation = object.__new__(plain), self.act
        steps = [functools.partial(_norm_and_activation, norm, activation) for norm in self.norms]
        vars(view).update(vars(self), act=None, norms=steps)
        return plain.forward(view, *args, **kwargs)

    return forward


def _has_pairs(model: Any) -> bool:
    if isinstance(model, torch.nn.Sequential):
        return any(itertools.starmap(_is_pair, itertools.pairwise(model)))
    is_next = not (model.act_first or model.supports_norm_batch)
    return is_next and any(_is_pair(norm, model.act) for norm in model.norms)


class MLP(_Swapped, pyg.MLP):
    forward = _with_fused_relu(pyg.MLP)


class GCN(_Swapped, pyg.GCN):
    forward = _with_fused_relu(pyg.GCN)


class GraphSAGE(_Swapped, pyg.GraphSAGE):
    forward = _with_fused_relu(pyg.GraphSAGE)


class GIN(_Swapped, pyg.GIN):
    forward = _with_fused_relu(pyg.GIN)


class GAT(_Swapped, pyg.GAT):
    forward = _with_fused_relu(pyg.GAT)


_CONTAINERS = {fused.__bases__[-1]: fused for fused in (Sequential, MLP, GCN, GraphSAGE, GIN, GAT)}


def fuse_batch_norms(model: torch.nn.Module) -> None:
    """Swap the classes of the batch norms in `model`, and then of the containers that can add their ReLU."""
    for module in model.modules():
        if type(module) is torch.nn.BatchNorm1d:
            module.__class__ = BatchNorm1d
    for module in model.modules():
        if type(module) in _CONTAINERS and _has_pairs(module):
            module.__class__ = _CONTAINERS[type(module)]
