"""`TrainStep`."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.data.data import BaseData

from tdgraph.batch import GraphBatch
from tdgraph.graphed.model import CapturedForward
from tdgraph.graphed.replayer import Replayer, check_mode
from tdgraph.integrations import lightning
from tdgraph.internals import pyg
from tdgraph.internals.training import tree_map_only
from tdgraph.training.update import Update


def _call(model: torch.nn.Module, batch: Any) -> Any:
    return model(batch)


class TrainStep:
    """A step of training: a replay of the model, as by `capture`, then the loss, clipping and the optimizer.

    The model is left as it was.

    Args:
        loss_fn: takes the model's output and the batch. It returns the loss, or a dict that has it as "loss".
        mode: as for `capture`.
        forward: `forward(model, batch)` calls a model that does not take a batch. It is replayed too.
        max_grad_norm: the norm that the gradients of the optimizer's parameters are clipped to.
        autocast: the dtype of autocast, around the model and the loss.
        compile: pass the graphs through `torch.compile`, or the model itself where it is not replayed.

    >>> import torch
    >>> from torch_geometric.data import Batch, Data
    >>> from tdgraph import TrainStep
    >>> model, batch = torch.nn.Linear(1, 1), Batch.from_data_list([Data(x=torch.ones(3, 1))] * 2)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> step = TrainStep(model, lambda out, _: out.square().mean(), optimizer, "padded", forward=lambda m, b: m(b.x))
    >>> bool(step(batch) > step(batch)), step.predict(batch).shape
    (True, torch.Size([6, 1]))
    """

    def __init__(
        self,
        model: torch.nn.Module,
        loss_fn: Callable[[Any, Any], Any],
        optimizer: torch.optim.Optimizer,
        mode: str = "auto",
        *,
        forward: Callable[[Any, Any], Any] | None = None,
        max_grad_norm: float | None = None,
        autocast: torch.dtype | None = None,
        compile: bool = False,
    ) -> None:
        check_mode(mode)
        if not isinstance(model, torch.nn.Module) or not callable(loss_fn) or not hasattr(optimizer, "param_groups"):
            raise TypeError("TrainStep takes a model, a loss function and an optimizer, in that order")
        lightning.check_optimizer(optimizer)
        if autocast not in (None, torch.bfloat16, torch.float16):
            raise ValueError(f"autocast must be torch.bfloat16, torch.float16 or None, not {autocast!r}")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be above 0, not {max_grad_norm}")
        self._model, self._loss_fn, self._optimizer, self._forward = model, loss_fn, optimizer, forward or _call
        self._mode, self._max_grad_norm, self._autocast, self._compiles = mode, max_grad_norm, autocast, compile
        self._update, self._predicts_with_gradients = Update(optimizer), False  # the latter for forces
        self.reset()

    def reset(self) -> None:
        """Forget all that was recorded and captured."""
        model, forward, self._inner = self._model, self._forward, None
        self._plain = lambda batch: forward(model, batch)
        if isinstance(model, DistributedDataParallel):  # whose own forward must run at each step
            self._inner = CapturedForward(model.module, vars(model.module).get("forward"), self._mode, self._compiles)
            self._replayer = self._inner.replayer
        else:
            self._replayer = Replayer(self._plain, {"model": model, "forward": forward}, self._mode, self._compiles)
        if self._compiles:
            self._plain = torch.compile(self._plain)

    def __call__(self, batch: Any) -> Any:
        """Zero the gradients, run forward and backward, clip, and step. Returns the loss or its dict, detached."""
        optimizer, device = self._optimizer, self._device()
        batch, is_plain = _moved(batch, device), not self._replayer.serves(device)
        self._update.zero_grad()
        with self._casting(device):
            result = self._loss_fn(self._run(batch, is_plain), batch)
        _loss_in(result).backward()
        if self._max_grad_norm is not None:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            torch.nn.utils.clip_grad_norm_(parameters, self._max_grad_norm)
        if self._mode == "eager":
            optimizer.step()
        else:
            self._update.step()
        return result.detach() if isinstance(result, Tensor) else tree_map_only(Tensor, Tensor.detach, dict(result))

    def predict(self, batch: Any) -> Any:
        """The model's output in eval mode, detached, also within tuples and dicts."""
        device, flags = self._device(), [(module, module.training) for module in self._model.modules()]
        batch, is_plain = _moved(batch, device), not self._replayer.serves(device)
        try:
            self._model.eval()
            with (
                torch.inference_mode(False),
                torch.set_grad_enabled(self._predicts_with_gradients),
                self._casting(device),
            ):
                return tree_map_only(Tensor, Tensor.detach, self._run(copy.copy(batch), is_plain))
        except RuntimeError as error:
            if self._predicts_with_gradients or "does not require grad" not in str(error):
                raise
        finally:
            for module, flag in flags:
                module.training = flag
        self._predicts_with_gradients = True
        return self.predict(batch)

    def explain(self) -> str:
        """What is replayed, at which capacities, or why not."""
        return self._replayer.explain()

    def _device(self) -> torch.device:
        return self._optimizer.param_groups[0]["params"][0].device

    def _casting(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._autocast is None else torch.autocast(device.type, self._autocast)

    def _run(self, batch: Any, is_plain: bool) -> Any:
        if is_plain:
            return self._plain(batch)
        if self._inner is None:
            return self._replayer(batch)
        with _replacing_forward(self._inner):
            return self._forward(self._model, batch)


@contextlib.contextmanager
def _replacing_forward(forward: CapturedForward) -> Iterator[None]:
    attributes = vars(forward.model)
    before, attributes["forward"] = attributes.get("forward"), forward
    try:
        yield
    finally:
        attributes["forward"] = before
        if before is None:
            del attributes["forward"]


def _loss_in(result: Any) -> Tensor:
    loss = result.get("loss") if isinstance(result, Mapping) else result
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss
    found = f"the shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
    found = f"the keys {list(result)}" if isinstance(result, Mapping) and loss is None else found
    raise ValueError(f'loss_fn must return a tensor of one value, or a dict with one as "loss", and gave {found}')


def _moved(batch: Any, device: torch.device) -> Any:
    """`batch` on the model's device. The caller's stays where it is."""
    if isinstance(batch, GraphBatch):
        return batch if batch.device == device else batch.to(device)
    if isinstance(batch, BaseData):
        values = (value for fields in pyg.mappings(batch).values() for value in fields.values())
        if any(isinstance(value, Tensor) and value.device != device for value in values):
            return copy.copy(batch).to(device, non_blocking=device.type == "cuda")
    return batch
