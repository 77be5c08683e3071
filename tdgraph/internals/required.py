"""The private names that must exist. Without this check, a missing one fails far from its cause, or is never called."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any


def require(module: str, *names: str, within: Callable[[Any], Any] | None = None) -> None:
    """Raise an ImportError that names the library and its version, unless `module` has all these dotted `names`.

    Args:
        within: makes an object from the module, for names that only instances have.
    """
    name, place = names[0], module
    # PyG's objects take a missing attribute for a field, and fail in other ways as they look for that.
    read: Callable[[Any, str], Any] = getattr if within is None else inspect.getattr_static
    try:
        owner = importlib.import_module(module)
        if within is not None:
            owner = within(owner)
            place = type(owner).__name__
        for name in names:
            functools.reduce(read, name.split("."), owner)
    except (ImportError, AttributeError) as error:
        package = module.partition(".")[0]
        if package not in sys.modules:
            raise  # the library itself is missing or broken, and its own error says how
        library, version = package.replace("_", "-"), getattr(sys.modules[package], "__version__", "(unknown version)")
        raise ImportError(
            f"tdgraph needs the private name {place}.{name}, which the installed {library} {version} does not have. "
            f"Install a version of {library} that tdgraph's README lists, or a newer tdgraph."
        ) from error


def require_all() -> None:
    """Only empty objects are made here, and no tensor: that could start a device or torch's threads."""
    _require_torch()
    _require_recording()
    _require_tensordict()
    _require_pyg()


def _require_torch() -> None:
    require("torch.optim.optimizer", "_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
    require(
        "torch.nn.modules.module",
        *(f"_global_{kind}_hooks" for kind in ("forward", "forward_pre", "backward", "backward_pre")),
    )
    require("torch", "Tensor._base")
    require("torch", "_C._are_functorch_transforms_active", "_C._functorch.is_legacy_batchedtensor", "_C._is_tracing")
    require("torch", "_C._len_torch_dispatch_stack", "_C._nn._parse_to", "_assert_async", "_check")
    require("torch", "Tensor._is_zerotensor", "Tensor._version", "UntypedStorage._new_shared", "ops.aten._unsafe_view")
    require("torch", "autograd.forward_ad._current_level", "compiler._is_exporting_flag")
    require("torch.utils.data", "_iterator", within=lambda data: data.DataLoader([]))


def _require_recording() -> None:
    require("torch.utils._python_dispatch", "TorchDispatchMode", "_disable_current_modes")
    require("torch.utils._pytree", "tree_map_only")
    require("torch.utils._device", "DeviceContext")
    require("torch._decomp", "decomposition_table")
    require("torch._dispatch.python", "enable_python_dispatcher", "no_python_dispatcher")
    require("torch._subclasses.fake_tensor", "FakeTensor", "FakeTensorMode")
    require("torch._ops", "OpOverload._can_decompose")
    answers = ("evaluate_sym_node", "evaluate_expr", "guard_or_defer_runtime_assert", "_maybe_evaluate_static")
    require("torch.fx.experimental.symbolic_shapes", *(f"ShapeEnv.{name}" for name in answers))
    require("torch.fx.experimental.sym_node", "SymNode.bool_")
    require("torch.utils._sympy.functions", "FloorDiv", "Max", "Min")
    require("torch.utils._sympy.printers", "PythonPrinter")
    require("torch.autograd", "_force_original_view_tracking", "_get_sequence_nr", "Variable._execution_engine")
    require("torch", "_foreach_copy_", "_foreach_mul", "_fused_adam_", "_fused_adamw_", "_fused_sgd_")
    require(
        "torch",
        "_segment_reduce",
        "_weight_norm",
        "Tensor._backward_hooks",
        "ops.aten._scaled_dot_product_efficient_attention",
    )
    require("torch", "_convert_indices_from_coo_to_csr")
    require("torch", "_weight_norm", "_nested_tensor_from_mask_left_aligned", "autograd._is_checkpoint_valid")
    require("torch._C", "_DisableAutocast", "_current_autograd_node", "_current_graph_task_id", "_is_fwd_grad_enabled")
    require("torch._C", "_construct_storage_from_data_pointer", "_get_dispatch_mode")
    require("torch._C", "_get_function_stack_at", "_get_fp32_precision_getter", "_get_deterministic_algorithms")
    require("torch._C._autograd", "_get_current_graph_task_keep_graph", "_top_saved_tensors_default_hooks")


def _require_tensordict() -> None:
    require("tensordict", "TensorClass._from_tensordict", "TensorClass._apply_nest")
    called = ("_new_unsafe", "_unbind", "_clone", "_memmap_", "_load_memmap", "_has_non_tensor", "_has_names")
    require("tensordict", *(f"TensorDict.{name}" for name in called))
    require("tensordict", "_tensordict", within=lambda module: module.TensorDict())
    # NonTensorData is a tensorclass that exists already, and defining one is slow.
    require("tensordict", "_tensordict", "_non_tensordict", within=lambda module: module.NonTensorData(None))


def _require_pyg() -> None:
    data = "torch_geometric.data"
    require(f"{data}.collate", "_collate")
    require(f"{data}.separate", "_separate")
    require(data, "_store._mapping", "_store._parent", within=lambda pyg: pyg.Data())
    require(data, "_global_store", "_node_store_dict", "_edge_store_dict", within=lambda pyg: pyg.HeteroData())
    require(data, "_key", within=lambda pyg: pyg.HeteroData()["node"])
    require(data, "Dataset._infer_num_classes")
    require(data, "_indices", "_data", within=lambda pyg: pyg.InMemoryDataset())
    books = ("_num_graphs", "_slice_dict", "_inc_dict")
    require(data, *books, within=lambda pyg: pyg.Batch.from_data_list([pyg.Data()]).stores[0])
    require(
        data, "_num_nodes", within=lambda pyg: pyg.InMemoryDataset.collate([pyg.Data(num_nodes=1)] * 2)[0].stores[0]
    )
