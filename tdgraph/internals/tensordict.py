"""What tdgraph needs of tensordict's private names."""

from __future__ import annotations

import os
from typing import Any

from tensordict import TensorClass, TensorDict


class KeepsOverrides(type(TensorClass)):  # type: ignore[misc]
    """A metaclass under which a TensorClass keeps its own methods, and those of its other bases.

    TensorClass's metaclass replaces `__getattr__`, `device`, `cat` and more, whatever the class defines.
    """

    def __new__(
        mcs, name: str, bases: tuple[type, ...], namespace: dict[str, Any], entries: tuple[str, ...] = ()
    ) -> Any:
        if not entries:
            raise TypeError(
                "GraphBatch cannot be subclassed: its operations would not keep the subclass. PyG's "
                "Batch.from_data_list tries to, so give it graphs.to_data_list(), or use graphs.to_pyg()."
            )
        kept = ("__module__", "__qualname__", "__doc__", "__classcell__")
        plain = {key: namespace[key] for key in kept if key in namespace}
        cls = super().__new__(mcs, name, bases, {**plain, "__annotations__": dict.fromkeys(entries, Any)})
        mixins = [owner for base in bases if base is not TensorClass for owner in base.__mro__[:-1]]
        members = {key: member for owner in reversed(mixins) for key, member in vars(owner).items()} | namespace
        cls._own_names = members.keys() - {*kept, "__dict__", "__weakref__", "__annotations__"}
        for key in cls._own_names:
            setattr(cls, key, members[key])
        return cls

    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], entries: Any = ()) -> None:
        super().__init__(name, bases, namespace)


class Hooks:
    """The private side of a TensorClass, in terms of three methods of its subclass, and some public ones."""

    def _root(self) -> Any:
        """The TensorDict of all entries."""
        raise NotImplementedError

    @classmethod
    def _adopt(cls, tensordict: Any) -> Any:
        """An instance around such a TensorDict."""
        raise NotImplementedError

    def _derived(self, result: Any) -> None:
        """Told of each instance that was made by mapping over this one's leaves."""
        raise NotImplementedError

    @property
    def _tensordict(self) -> Any:
        return self._root()

    @property
    def _non_tensordict(self) -> dict[str, Any]:
        return {}

    @classmethod
    def _from_tensordict(cls, tensordict: Any, non_tensordict: Any = None, safe: bool = True, **_: Any) -> Any:
        return cls._adopt(tensordict)

    @classmethod
    def _new_unsafe(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._adopt(TensorDict._new_unsafe(*args, **kwargs))

    def _apply_nest(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("inplace") or kwargs.get("out") is not None:
            raise NotImplementedError("A TensorDict cannot apply in place to graphs. Use GraphBatch.apply.")
        result = TensorClass._apply_nest(self, *args, **kwargs)
        if type(result) is type(self) and result is not self:
            self._derived(result)
        return result

    def _unbind(self: Any, dim: int) -> Any:
        return self.unbind(dim)

    def _clone(self: Any, recurse: bool = True) -> Any:
        return self.clone(recurse)

    def _memmap_(self: Any, *, prefix: Any, inplace: bool, like: bool, existsok: bool, **_: Any) -> Any:
        if prefix is None or like:
            raise NotImplementedError("Graphs are mapped by memmap(path) only: it needs a path, and their values")
        # tensordict takes a "~" literally for its own files, and ours must lie among them.
        return self.memmap(os.path.abspath(prefix), existsok=existsok)

    @property
    def _has_non_tensor(self) -> bool:
        return True

    def _has_names(self) -> bool:
        return False


def entries(tensordict: Any) -> dict[str, Any]:
    """The dict behind a plain TensorDict. Writing to it checks neither shapes nor locks."""
    return tensordict._tensordict


def unchecked(batch_size: Any, device: Any) -> Any:
    """An empty TensorDict, made quickly."""
    return TensorDict._new_unsafe({}, batch_size=batch_size, device=device)
