"""Which rows are padding, while `ignore_padding` is at work. The length of a tensor tells its set."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class Masks:
    """The padding of one batch, which comes after the real rows of each set.

    Attributes:
        real: bool [rows] for each padded set. No two have the same length.
        vectors: each `batch` vector, with its `ptr`.
        is_loud: guarded padding gets values beyond all real ones, so that a model which sees it gives another result.
    """

    real: list[Tensor]
    vectors: list[tuple[Tensor, Tensor]]
    is_loud: bool = False


class Active:
    """One for the process, since autograd's threads run a checkpointed forward pass again."""

    masks: Masks | None = None


def real_rows(x: Any) -> Tensor | None:
    """The mask of the rows of `x`, if they are those of a padded set."""
    if Active.masks is not None and isinstance(x, Tensor) and x.dim() and x.layout is torch.strided and not x.is_nested:
        for mask in Active.masks.real:
            if mask.shape[0] == x.shape[0] and mask.device == x.device:
                return mask
    return None


def known_offsets(index: Tensor | None) -> Tensor | None:
    """The `ptr` of `index`, if that is a `batch` vector of the padded batch."""
    for vector, ptr in () if Active.masks is None else Active.masks.vectors:
        if vector is index:
            return ptr
    return None


def along(mask: Tensor, x: Tensor) -> Tensor:
    return mask.view(-1, *[1] * (x.dim() - 1))


def guarded(x: Any) -> Any:
    """`x` with the first row in place of its padding, to which no gradient passes.

    What is finite for a real row is then finite for the padding, so its zero gradient adds nothing to a parameter's.
    """
    if (mask := real_rows(x)) is None or not x.is_floating_point():
        return x
    return torch.where(along(mask, x), x, x[:1].detach())


def guarded_apart(x: Any) -> Any:
    """As `guarded`, with the real rows in turn, for a layer that may divide by the difference of two rows."""
    if (mask := real_rows(x)) is None or not x.is_floating_point():
        return x
    rows = torch.arange(x.shape[0], device=x.device) % mask.sum().clamp(min=1)
    return torch.where(along(mask, x), x, x.detach().index_select(0, rows))


def guarded_result(x: Any) -> Any:
    """As `guarded`, or loud."""
    if (mask := real_rows(x)) is None or not (
        Active.masks and Active.masks.is_loud and x.is_floating_point() and x.numel()
    ):
        return guarded(x)
    height = 2 * torch.where(along(mask, x), x.detach(), 0).nan_to_num(0, 0, 0).abs().max() + 1
    rows, columns = (torch.arange(each, device=x.device) for each in (x.shape[0], x[0].numel()))
    signs = (rows[:, None] + columns) % 2 * 2 - 1
    apart = 1.5 + (rows[:, None] * (columns + 1)).sin() / 2  # no two rows are equal
    return torch.where(along(mask, x), x, (height * signs * apart).to(x.dtype).view(x.shape))
