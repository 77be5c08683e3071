"""A loader's state: tensors and plain values. Later versions add keys, and open every earlier state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as distributed
from torch.utils.data import IterableDataset

from tdgraph.integrations import lightning
from tdgraph.loading.budget import BudgetSampler, sizes_checksum
from tdgraph.loading.sampling import (
    draw_seed,
    draw_unused_permutation,
    epoch_owner,
    is_repeatable,
    length,
    warn_of_whole_epoch,
)

VERSION = 1


def _identity(loader: Any) -> dict[str, Any]:
    """What a position within an epoch depends on."""
    if isinstance(loader.dataset, IterableDataset) or not hasattr(loader.dataset, "__len__"):
        return {}
    batch_sampler, found = loader.batch_sampler, {"graphs": len(loader.dataset)}
    sampler = getattr(batch_sampler, "sampler", batch_sampler)
    for name in ("batch_size", "drop_last", "seed", "num_replicas", "shuffle", "max_nodes", "max_edges", "max_graphs"):
        value = getattr(batch_sampler, name, getattr(sampler, name, None))
        if hasattr(value, "__index__"):
            found[name] = int(value)  # type: ignore[arg-type]
    return {"sampler": type(sampler).__name__, **found}


def _generators(loader: Any) -> dict[str, torch.Generator]:
    """Those that decide the order, other than torch's global one."""
    owners = {"loader": loader, "sampler": getattr(loader.batch_sampler, "sampler", loader.sampler)}
    found = {name: getattr(owner, "generator", None) for name, owner in owners.items()}
    return {name: generator for name, generator in found.items() if isinstance(generator, torch.Generator)}


def derived_generator(generator: torch.Generator | None, step: int) -> torch.Generator:
    """A generator that depends on the state of another, or of the global one, and leaves that as it is."""
    side = (generator or torch.default_generator).clone_state()
    return side.manual_seed(draw_seed(side) ^ step)


def _world_size() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def _rank(loader: Any) -> int:
    for sampler in (loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)):
        if isinstance(rank := getattr(sampler, "rank", None), int):
            return rank
    return distributed.get_rank() if _world_size() > 1 else 0


def save(loader: Any) -> dict[str, Any]:
    by_trainer = lightning.is_saving()
    state = _state_of_this_rank(loader, by_trainer) if loader._loaded is None else dict(loader._loaded)
    return lightning.with_all_ranks(state) if by_trainer else state


def _state_of_this_rank(loader: Any, by_trainer: bool) -> dict[str, Any]:
    state = {"version": VERSION, "order": _identity(loader), "started": loader._inner is not None}
    total, latest = length(loader), loader._tracker.latest
    if (progress := loader._tracker.current(total, of_training=by_trainer)) is not None:
        unused = by_trainer and lightning.holds_a_batch(total, progress.delivered)
        remainder = progress.resumable and progress.resumable.remainder(with_latest=unused)
        state.update(delivered=progress.delivered - unused, remainder=remainder)
    elif not by_trainer and latest is not None and latest.resumable is not None:
        # After the last batch a `for` loop asks for one more, and a trainer does not.
        state["redraw"] = latest.resumable.has_pending_draw
    if (owner := epoch_owner(loader.batch_sampler)) is not None:
        state["epoch"] = owner.epoch
    if isinstance(owner, BudgetSampler):
        state.update(epoch_used=owner._used, sizes=sizes_checksum(owner))
    generators = {name: generator.get_state() for name, generator in _generators(loader).items()}
    return {**state, "rank": _rank(loader), "generators": generators}


def load(loader: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Set the samplers of `loader` as they were, and return the state from which its next epoch starts."""
    if given.get("version") != VERSION:
        raise ValueError(f"This is no state of tdgraph's DataLoader of version {VERSION}")
    ranks = given.get("ranks", ())
    state = dict(ranks[distributed.get_rank()] if len(ranks) == _world_size() > 1 else given)
    state.pop("ranks", None)
    rank, owner = _rank(loader), epoch_owner(loader.batch_sampler)
    is_same_rank = state.get("rank", rank) == rank
    if state.get("remainder") is not None:
        _check_order(loader, state, owner)
        if not is_repeatable(loader.batch_sampler):
            state["remainder"] = _for_this_rank(state, is_same_rank)
    elif state.get("delivered"):
        warn_of_whole_epoch()
    if isinstance(owner, BudgetSampler) and "epoch_used" in state:
        owner.epoch, owner._used = state["epoch"], state["epoch_used"]
    for name, generator in _generators(loader).items():
        if name in state["generators"]:
            saved = generator.clone_state().set_state(state["generators"][name].cpu())
            if is_same_rank or saved.initial_seed() == generator.initial_seed():
                generator.set_state(saved.get_state())
    if state.get("redraw"):
        draw_unused_permutation(loader.batch_sampler)
    return {**state, "rank": rank}


def _check_order(loader: Any, state: Mapping[str, Any], owner: Any) -> None:
    then, now = state["order"], _identity(loader)
    # A remainder that lists its graphs does not depend on the sampler.
    listed = "items" in state["remainder"]
    for name in ("graphs", "batch_size") if listed else {**then, **now}:
        if then.get(name) != now.get(name):
            raise ValueError(f"The state was saved with {name}={then.get(name)}, but now {name}={now.get(name)}")
    if not listed and "sizes" in state and state["sizes"] != sizes_checksum(owner):
        raise ValueError("The state was saved with graphs of other sizes, from which the batches were planned")


def _for_this_rank(state: Mapping[str, Any], is_same_rank: bool) -> dict[str, Any]:
    """The remainder of a sampler whose order depends on more than its epoch. Another rank's gives only a position."""
    remainder = state["remainder"]
    if is_same_rank and ("items" in remainder or "replay" in remainder):
        return remainder  # type: ignore[no-any-return]
    position = {"next": state["delivered"], "outstanding": []}
    if "replay" in remainder:
        position = {**remainder, "coming": None, "replay": {**remainder["replay"], "checksum": None, "changed": {}}}
    if state["delivered"] and ("replay" not in remainder or remainder["replay"]["draws"]):
        raise ValueError(
            "The state does not tell this rank's own order, so graphs would be repeated or left out. Save and load "
            "loader.state_dict() on each rank, or use a DistributedSampler or a BudgetSampler."
        )
    return position
