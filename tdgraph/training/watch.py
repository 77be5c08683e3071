"""A pass with no chance in it, which notes the first call that a CUDA graph could not hold."""

from __future__ import annotations

import math
import sys
import traceback
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn.aggr import Aggregation

from tdgraph.internals.training import TorchDispatchMode, argument_names, tree_flatten

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_GOLDEN = (math.sqrt(5) - 1) / 2
_FUSE = "Call tdgraph.nn.fuse(model)."
_POOLS = ("global_add_pool", "global_mean_pool", "global_max_pool")
_REMEDIES = {
    **dict.fromkeys(["GCNConv", "GATConv", "GATv2Conv", "GPSConv"], _FUSE),
    **{name: f"Use tdgraph.nn.{name}, or give it size=batch.num_graphs." for name in _POOLS},
    **dict.fromkeys(["radius_graph", "knn_graph", "radius", "knn", "fps"], "Search in the data set's transform."),
    "to_dense_batch": "Use tdgraph.nn.to_dense_batch with max_num_nodes, or tdgraph.ops.segment_attention.",
    "Aggregation": "Give it dim_size=batch.num_graphs.",
    "BatchNorm1d": "Give it a momentum.",
}
_LIBRARIES = ("torch", "torch_geometric", "tdgraph")


def _culprit() -> str:
    """The innermost call that has a known remedy, or else the innermost line of the user's."""
    place = ""
    for frame, line in traceback.walk_stack(sys._getframe()):
        module, owner = frame.f_globals.get("__name__", ""), type(frame.f_locals.get("self"))
        if module in ("tdgraph.training.job", "tdgraph.training.passes"):
            break
        library, function = module.partition(".")[0], frame.f_code.co_name
        if library not in _LIBRARIES:
            place = place or f"in {function} ({Path(frame.f_code.co_filename).name}, line {line})"
            continue
        is_aggregation = function == "__call__" and issubclass(owner, Aggregation)
        for name, key in ((function, function), (owner.__name__, "Aggregation" if is_aggregation else owner.__name__)):
            if key in _REMEDIES and (library != "tdgraph" or module == "tdgraph.neighbors"):
                is_fused = _REMEDIES[key] == _FUSE and owner.__module__.startswith("tdgraph")
                remedy = "tdgraph.nn.explain(model) may say why." if is_fused else _REMEDIES[key]
                return f"in {name}. {remedy}" if library != "torch_geometric" else f"in PyG's {name}. {remedy}"
    return f"{place or 'in the model'}. Use batch.num_graphs for a count, and torch.where for a choice."


class Watch(TorchDispatchMode):
    """Dropout keeps everything, and any other draw is a fixed pattern, in which real rows do not depend on padding.

    Attributes:
        obstacle: the first call that cannot be captured on `device`, in words, or "".
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.obstacle = device, ""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        given = dict(zip(argument_names(func), args)) | (kwargs or {})
        if name == "native_dropout":
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        if "dropout_p" in given:
            given["dropout_p"] = 0.0
            args, kwargs = tuple(given.values())[: len(args)], {each: given[each] for each in kwargs or ()}
        out = func(*args, **kwargs or {})
        if not self.obstacle and (fault := self._fault(func, name, given, out)):
            self.obstacle = f"{'item' if name == '_local_scalar_dense' else name}() {fault}, {_culprit()}"
        if torch.Tag.nondeterministic_seeded in func.tags and isinstance(out, Tensor):
            _fix_draw(name, given, out)
        return out

    def _fault(self, func: Any, name: str, given: dict[str, Any], out: Any) -> str:
        tensors = [each for each in tree_flatten(given)[0] if isinstance(each, Tensor)]
        if torch.Tag.nondeterministic_seeded in func.tags and isinstance(out, Tensor) and out.device != self.device:
            return "draws on the host"
        if name in ("_to_copy", "copy_") and len({each.device for each in (*tensors, out)}) > 1:
            return "copies between the host and the device"
        if not any(each.device == self.device for each in tensors):
            return ""
        if name in _INDEXING:
            indices = [each for each in given["indices"] if each is not None]
            if any(each.device != self.device for each in indices):
                return "copies an index from the host"
            is_fill = name != "index" and given["values"].numel() == 1 and given["values"].is_cpu and len(indices) == 1
            waits = not is_fill and any(each.dtype in (torch.bool, torch.uint8) for each in indices)
        else:
            waits = torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
        return "waits for the device" if waits and given.get("output_size") is None else ""


def _fix_draw(name: str, given: dict[str, Any], out: Tensor) -> None:
    """Draws of whole numbers reach their upper end, so that one among all nodes meets the padding."""
    name = name.removesuffix("_").removesuffix("_like")
    if name == "bernoulli":
        out.fill_(1)
    elif name == "randint":
        out.fill_(given["high"] - 1)
    elif name == "randperm":
        out.copy_(torch.arange(len(out) - 1, -1, -1, device=out.device))
    elif name in ("rand", "randn", "uniform", "normal", "exponential"):
        out.copy_((torch.arange(1, out.numel() + 1, device=out.device) * _GOLDEN % 1).view(out.shape) * 0.9 + 0.05)
