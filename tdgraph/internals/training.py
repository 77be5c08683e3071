"""What `TrainStep` needs of torch's private names."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import tree_map_only as tree_map_only

fused_adam, fused_adamw, fused_sgd = torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_


def has_own_step(optimizer: Any) -> bool:
    """Whether a fused update would skip hooks or a replaced `step`. A scheduler's wrapper only counts calls."""
    is_replaced = "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")
    hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(is_replaced or hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def mark_stepped(optimizer: Any) -> None:
    """A scheduler warns unless it has seen a call of `step`."""
    optimizer._opt_called = True
