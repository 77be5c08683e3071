"""Which of TensorClass's methods a `GraphBatch` takes as they are. It refuses the others.

Most of them treat every leaf alike, and so would add to `edge_index` or reshape across graphs. A list of the
safe ones also keeps out whatever a later tensordict adds.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection
from typing import Any

from tdgraph.batch.fields import DERIVED, WIDTHS
from tdgraph.integrations import torchdata

# The inherited methods that are meant for users, and so are offered for completion.
DOCUMENTED = frozenset({"get", "keys", "values", "items", "lock_", "unlock_", "to_tensordict"})
# They read the leaves, or write them in a way that the batch takes back. A parent TensorDict needs many of them.
SAFE = DOCUMENTED | frozenset(
    {"get_at", "get_item_shape", "get_non_tensor", "del_", "sorted_keys"}
    | {"non_tensor_items", "entry_class", "is_empty", "empty", "to_dict"}
    | {"shape", "size", "ndim", "dim", "ndimension", "batch_dims", "numel", "bytes", "dtype", "requires_grad"}
    | {"is_cpu", "is_cuda", "is_meta", "is_contiguous", "is_non_tensor"}
    | {"clear_device_", "fields", "from_tensordict"}
)
OPERATORS = (
    *("abs", "neg", "invert", "mod", "lt", "le", "gt", "ge"),
    *(form + name for name in ("add", "sub", "mul", "truediv", "pow", "and", "or", "xor") for form in ("", "r", "i")),
)


class Refused(AttributeError, NotImplementedError):
    """To `hasattr`, a refused method does not exist."""


def refusal(name: str) -> Refused:
    return Refused(
        f"GraphBatch has no field {name!r}, and TensorClass's {name} is not supported for graphs. "
        f"Apply it to a field, such as batch.x."
    )


def refuse_the_rest(cls: type, defined: Collection[str]) -> frozenset[str]:
    """Hide the public members of `cls` that are neither `defined` nor SAFE, and return their names.

    A field of such a name, as `norm` or `type`, is then read like any other. `dir` of an instance lists its
    fields, and of the public members only `defined` and DOCUMENTED.
    """

    def on_class(name: str, *args: Any, **kwargs: Any) -> Any:
        raise refusal(name)

    def operator(self: Any, *args: Any) -> Any:
        raise TypeError("Arithmetic and comparisons make no sense for whole graphs. Apply them to a field.")

    def listing(self: Any) -> set[str]:
        private = {name for name in object.__dir__(self) if name.startswith("_")}
        return {*private, *defined, *DOCUMENTED, *_field_attributes(self)}

    names = frozenset(name for name in dir(cls) if not name.startswith("_") and name not in defined) - SAFE
    for name in names:
        if name.startswith(("from", "load")) or inspect.ismethod(getattr(cls, name)):
            setattr(cls, name, staticmethod(functools.partial(on_class, name)))
        else:
            setattr(cls, name, _as_field(name))
    torchdata.mark_stateless(cls)
    for name in OPERATORS:
        setattr(cls, f"__{name}__", operator)
    cls.__dir__ = listing  # type: ignore[method-assign,assignment]
    return names


def _field_attributes(batch: Any) -> set[str]:
    """The fields and derived values that this batch gives as attributes."""
    schema = batch._current().schema
    names = {*DERIVED, *WIDTHS}
    if schema.heterogeneous:
        names = names - {"batch", "ptr"} | {"node_types", "edge_types", "batch_dict", "ptr_dict"}
    for (store, name, *_), role in schema.roles.items():
        if role.kind.is_field:
            names.add(name if store is None else f"{name}_dict")
    return {name for name in names if name.isidentifier()}


def _as_field(name: str) -> property:
    return property(lambda self: self.__getattr__(name))
