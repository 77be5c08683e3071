"""A loader's state: tensors and plain values. Later versions add keys, and open every earlier state."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as distributed
from torch.utils.data import IterableDataset

from tdgraph.internals.frameworks import lightning_is_saving
from tdgraph.loading.budget import BudgetSampler, sizes_checksum
from tdgraph.loading.sampling import (
    Tickets,
    draw_second_order,
    draw_seed,
    epoch_keeper,
    is_repeatable,
    length,
    warn_of_whole_epoch,
)

VERSION = 1


class Progress:
    """How far one pass over a loader has come. It outlives the iterator, and so must not hold its workers."""

    def __init__(self, iterator: Any, tickets: Tickets | None, delivered: int) -> None:
        self.iterator, self.tickets, self.delivered = weakref.ref(iterator), tickets, delivered
        self.first, self.has_ended = delivered, False

    @property
    def is_held(self) -> bool:
        return self.iterator() is not None

    @property
    def is_a_look(self) -> bool:
        return self.delivered - self.first <= 1


def turn_to(loader: Any, progress: Progress) -> None:
    """Make `progress` the pass that was used last."""
    others = (loader._latest, *(loader._earlier or ()))
    loader._earlier = [each for each in others if each is not None and each is not progress and each.is_held]
    loader._latest = progress


def _under_way(loader: Any, by_lightning: bool) -> Progress | None:
    """The pass that was used last. If that is over, or was a look and is dropped, the one that it interrupted."""
    total = length(loader)  # trainers stop at the last batch, and move on

    def goes_on(each: Progress) -> bool:
        return not each.has_ended and (each.tickets is None or total is None or each.delivered < total)

    if by_lightning and loader._trained is not None:
        return loader._trained if goes_on(loader._trained) else None
    latest = loader._latest if loader._latest is not None and goes_on(loader._latest) else None
    if latest is not None and (latest.is_held or not latest.is_a_look):
        return latest
    return next(
        (each for each in loader._earlier or () if goes_on(each) and each.is_held and not each.is_a_look), latest
    )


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


def side_generator(generator: torch.Generator | None, step: int) -> torch.Generator:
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
    by_lightning = lightning_is_saving()
    state = _own_state(loader, by_lightning) if loader._loaded is None else dict(loader._loaded)
    if by_lightning and _world_size() > 1:
        ranks: list[Any] = [None] * _world_size()
        distributed.all_gather_object(ranks, state)
        return {**state, "ranks": ranks}
    return state


def _own_state(loader: Any, by_lightning: bool) -> dict[str, Any]:
    state = {"version": VERSION, "order": _identity(loader), "started": loader._inner is not None}
    if (progress := _under_way(loader, by_lightning)) is not None:
        # Lightning holds one batch in reserve from a loader that has no length.
        reserve = by_lightning and length(loader) is None and progress.delivered > 0
        remainder = progress.tickets and progress.tickets.remainder(with_latest=reserve)
        state.update(delivered=progress.delivered - reserve, remainder=remainder)
    elif not by_lightning and loader._latest is not None and loader._latest.tickets is not None:
        # After the last batch a `for` loop asks for one more, and Lightning does not.
        state["redraw"] = loader._latest.tickets.owes_a_draw
    if (keeper := epoch_keeper(loader.batch_sampler)) is not None:
        state["epoch"] = keeper.epoch
    if isinstance(keeper, BudgetSampler):
        state.update(epoch_used=keeper._used, sizes=sizes_checksum(keeper))
    generators = {name: generator.get_state() for name, generator in _generators(loader).items()}
    return {**state, "rank": _rank(loader), "generators": generators}


def load(loader: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Set the samplers of `loader` as they were, and return the state from which its next epoch starts."""
    if given.get("version") != VERSION:
        raise ValueError(f"This is no state of tdgraph's DataLoader of version {VERSION}")
    ranks = given.get("ranks", ())
    state = dict(ranks[distributed.get_rank()] if len(ranks) == _world_size() > 1 else given)
    state.pop("ranks", None)
    rank, keeper = _rank(loader), epoch_keeper(loader.batch_sampler)
    is_own = state.get("rank", rank) == rank
    if state.get("remainder") is not None:
        _check_order(loader, state, keeper)
        if not is_repeatable(loader.batch_sampler):
            state["remainder"] = _for_this_rank(state, is_own)
    elif state.get("delivered"):
        warn_of_whole_epoch()
    if isinstance(keeper, BudgetSampler) and "epoch_used" in state:
        keeper.epoch, keeper._used = state["epoch"], state["epoch_used"]
    for name, generator in _generators(loader).items():
        if name in state["generators"]:
            saved = generator.clone_state().set_state(state["generators"][name].cpu())
            if is_own or saved.initial_seed() == generator.initial_seed():
                generator.set_state(saved.get_state())
    if state.get("redraw"):
        draw_second_order(loader.batch_sampler)
    return {**state, "rank": rank}


def _check_order(loader: Any, state: Mapping[str, Any], keeper: Any) -> None:
    then, now = state["order"], _identity(loader)
    # A remainder that lists its graphs does not depend on the sampler.
    listed = "items" in state["remainder"]
    for name in ("graphs", "batch_size") if listed else {**then, **now}:
        if then.get(name) != now.get(name):
            raise ValueError(f"The state was saved with {name}={then.get(name)}, but now {name}={now.get(name)}")
    if not listed and "sizes" in state and state["sizes"] != sizes_checksum(keeper):
        raise ValueError("The state was saved with graphs of other sizes, from which the batches were planned")


def _for_this_rank(state: Mapping[str, Any], is_own: bool) -> dict[str, Any]:
    """The remainder of a sampler whose order depends on more than its epoch. Another rank's gives only a place."""
    remainder = state["remainder"]
    if is_own and ("items" in remainder or "replay" in remainder):
        return remainder  # type: ignore[no-any-return]
    place = {"next": state["delivered"], "outstanding": []}
    if "replay" in remainder:
        place = {**remainder, "coming": None, "replay": {**remainder["replay"], "checksum": None, "changed": {}}}
    if state["delivered"] and ("replay" not in remainder or remainder["replay"]["draws"]):
        raise ValueError(
            "The state does not tell this rank's own order, so graphs would be repeated or left out. Save and load "
            "loader.state_dict() on each rank, or use a DistributedSampler or a BudgetSampler."
        )
    return place
