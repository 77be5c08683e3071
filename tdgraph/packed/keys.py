"""How fields and sets are named, inside the package and in messages."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

Store = Any  # None for the graph as a whole; in a heterogeneous one also a node type or an edge type (a triple)
SetKey = tuple[str, Store]  # the level, such as "node" or "face", and the store
Key = tuple[Any, ...]  # the store, the field's name, then the steps into nested dicts and lists

GRAPH: SetKey = ("graph", None)
NODE: SetKey = ("node", None)
EDGE: SetKey = ("edge", None)


class Item(NamedTuple):
    """A step of a `Key` into a list."""

    position: int


NOTES = Item(-1)  # `(*key, NOTES)` holds what it takes to give a graph its value of `key` back exactly


def store_set(store: Store) -> SetKey:
    """The nodes or the edges of a type. For the store None, the nodes of a homogeneous graph."""
    return ("edge" if isinstance(store, tuple) else "node", store)


def steps(key: Key) -> tuple[str, ...]:
    """A key as strings: the parts of its type, its name, then its nested steps."""
    store, *path = key
    head: tuple[Hashable, ...] = () if store is None else store if isinstance(store, tuple) else (store,)
    return tuple(str(step.position if isinstance(step, Item) else step) for step in (*head, *path))


def field_name(key: Key) -> str:
    """How a message names a field."""
    name = repr(".".join(steps((None, *key[1:]))))
    return name if key[0] is None else f"{name} of type {key[0]!r}"


def set_name(set_key: SetKey) -> str:
    """How a message names the members of a set."""
    level, store = set_key
    name = f"{level}s" if level in ("node", "edge", "graph") else f"rows of the set {level!r}"
    return name if store is None else f"{name} of type {store!r}"


def rule_name(key: Key) -> str:
    """The name that PyG's rules see: the innermost key of a dict."""
    return str(next(step for step in reversed(key) if not isinstance(step, Item)))
