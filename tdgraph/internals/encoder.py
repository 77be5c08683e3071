"""What `nn.TransformerEncoder` does in inference, and cannot do under a function mode.

It then runs on a nested tensor, so that its masked positions come out as zeros. It first asks `IS_LEFT_ALIGNED`.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

IS_LEFT_ALIGNED = torch._nested_tensor_from_mask_left_aligned


def skips_its_check(module: torch.nn.Module) -> bool:
    is_encoder = isinstance(module, torch.nn.TransformerEncoder) and not module.training
    return is_encoder and getattr(module, "use_nested_tensor", False) and not module.mask_check


def answer_as_nested(source: Tensor, is_real: Tensor) -> bool:
    """Stands for `IS_LEFT_ALIGNED`, and has the calling encoder's last layer give those zeros in this call."""
    frame: Any = sys._getframe()
    while frame.f_code is not torch.nn.TransformerEncoder.forward.__code__:
        frame = frame.f_back
    layers, mask = frame.f_locals["self"].layers, frame.f_locals["mask"]
    is_tracked = torch.is_grad_enabled() and any(part.requires_grad for part in (source, *layers[0].parameters()))
    if is_tracked or mask is not None or torch.is_autocast_enabled() or (is_real[:, 1:] > is_real[:, :-1]).any():
        return False

    def zero(layer: Any, arguments: Any, out: Tensor) -> Tensor:
        handle.remove()
        return out.masked_fill(~is_real[..., None], 0)

    handle = layers[-1].register_forward_hook(zero)
    return False
