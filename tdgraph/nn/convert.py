"""`fuse` and `explain`, for a model that exists."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch_geometric.nn import GPSConv as PlainGPSConv
from torch_geometric.nn import MessagePassing

from tdgraph.nn.attention import GATConv, GATv2Conv, TransformerConv
from tdgraph.nn.batch_norm import fuse_batch_norms
from tdgraph.nn.conv import GCNConv, GINConv, GINEConv, GraphConv, SAGEConv
from tdgraph.nn.gps import GPSConv
from tdgraph.nn.message_passing import FusedMessagePassing
from tdgraph.nn.schnet import CFConv, GaussianSmearing

Model = TypeVar("Model", bound=torch.nn.Module)
_LAYERS = (CFConv, GATConv, GATv2Conv, GCNConv, GINConv, GINEConv, GPSConv, GraphConv, SAGEConv, TransformerConv)
_FUSED = {layer._plain: layer for layer in (*_LAYERS, GaussianSmearing)}


def fuse(model: Model) -> Model:
    """Turn PyG's layers and the batch norms of a model into tdgraph's fused ones, in place.

    Args:
        model: any module. Its parameters and its `state_dict` stay as they are.

    Returns:
        `model` itself.

    Example:
        >>> from torch_geometric.nn import GIN
        >>> from tdgraph.nn import explain, fuse
        >>> print(explain(fuse(GIN(4, 8, num_layers=1))))
        convs.0 (GINConv): fused
    """
    for layer in model.modules():
        if type(layer) in _FUSED:
            layer.__class__ = _FUSED[type(layer)]
            if getattr(vars(layer).get("propagate"), "__module__", "").startswith("torch_geometric"):
                del layer.propagate  # PyG leaves its own there after explaining
    fuse_batch_norms(model)
    return model


def explain(model: torch.nn.Module) -> str:
    """Say which layers of a model are fused.

    Args:
        model: any module.

    Returns:
        A line for each message passing layer: whether it is fused, and if not, why. After them, for each captured
        module, what is replayed.

    Example:
        >>> from torch_geometric.nn import GIN
        >>> from tdgraph.nn import explain
        >>> print(explain(GIN(4, 8, num_layers=1)))
        convs.0 (GINConv): not fused, since fuse() has not been called
    """
    lines = []
    for name, layer in model.named_modules():
        if not isinstance(layer, (MessagePassing, PlainGPSConv)):
            continue
        if isinstance(layer, (FusedMessagePassing, GPSConv)):
            reason = layer._why_not_fused()
        elif type(layer) in _FUSED:
            reason = "fuse() has not been called"
        else:
            base = next((plain.__name__ for plain in _FUSED if isinstance(layer, plain)), None)
            reason = f"it subclasses PyG's {base}, and not tdgraph's" if base else "tdgraph has no such layer"
        lines.append(
            f"{name or 'the model'} ({type(layer).__name__}): {f'not fused, since {reason}' if reason else 'fused'}"
        )
    for name, module in model.named_modules():
        report = getattr(vars(module).get("forward"), "explain", None)
        if callable(report):
            lines.append(f"{name}: {report()}" if name else report())
    return "\n".join(lines) or "The model has no message passing layers, and is not captured."
