"""Each drop-in under torch's tracers, exporters and transforms gives what it gives eagerly, also on other sizes."""

import io
import math
import subprocess
import sys
import warnings

import onnxruntime
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as pyg_nn

from tdgraph import nn, ops, scatter

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

POOL = nn.Pool(("sum", "mean", "max", "min", "var", "std", "logsumexp"))


def by_index(name):
    return lambda x, index, ptr, y, size: getattr(scatter, name)(x, index, 0, dim_size=size)


def coo(name):
    return lambda x, index, ptr, y, size: getattr(scatter, name)(x, index, dim_size=size)


def csr(name):
    return lambda x, index, ptr, y, size: getattr(scatter, name)(x, ptr)


REDUCTIONS = ("sum", "mean", "min", "max")
SCATTERS = (*REDUCTIONS, "mul", "std", "logsumexp", "softmax", "log_softmax")
# x: [N, F], index: [N], ptr: [B + 1], y: [B, F], and size: B or None.
CALLS = {
    "add_pool": lambda x, index, ptr, y, size: nn.global_add_pool(x, index, size),
    "mean_pool": lambda x, index, ptr, y, size: nn.global_mean_pool(torch.stack([x, -x]), index, size),
    "max_pool": lambda x, index, ptr, y, size: nn.global_max_pool(x[:, 0], index.int(), size),
    "one_graph": lambda x, index, ptr, y, size: nn.global_max_pool(x, None),
    "integers": lambda x, index, ptr, y, size: (
        nn.global_mean_pool(index, index, size),
        nn.global_max_pool(-index, index, size),
    ),
    "softmax": lambda x, index, ptr, y, size: nn.softmax(x, index, num_nodes=size),
    "softmax_ptr": lambda x, index, ptr, y, size: nn.softmax(x.t(), ptr=ptr, dim=-1),
    "dense": lambda x, index, ptr, y, size: nn.to_dense_batch(x, index, -1, None if size is None else 3, size),
    "Pool": lambda x, index, ptr, y, size: POOL(x, index, dim_size=size),
    "Pool_ptr": lambda x, index, ptr, y, size: POOL(x, ptr=ptr),
    **{f"scatter_{name}": by_index(f"scatter_{name}") for name in SCATTERS},
    "scatter_out": lambda x, index, ptr, y, size: scatter.scatter(x, index, 0, y + ptr[1:, None], reduce="max"),
    "scatter_last": lambda x, index, ptr, y, size: scatter.scatter_mean(x.t(), index, dim_size=size),
    **{f"{name}_coo": coo(f"segment_{name}_coo") for name in ("mean", "max")},
    **{f"{name}_csr": csr(f"segment_{name}_csr") for name in REDUCTIONS},
    "gather_coo": lambda x, index, ptr, y, size: scatter.gather_coo(y, index),
    "gather_csr": lambda x, index, ptr, y, size: scatter.gather_csr(
        y, ptr, None if size is None else x + index[:, None]
    ),
    "segment_reduce": lambda x, index, ptr, y, size: ops.segment_reduce(x, ptr, ("mean", "min")),
    "segment_softmax": lambda x, index, ptr, y, size: ops.segment_softmax(x, ptr),
    "segment_broadcast": lambda x, index, ptr, y, size: ops.segment_broadcast(
        y, ptr, None if size is None else x.size(0)
    ),
}
# Exports and symbolic sizes are slow, so those tools get a few calls, which reach each kind of formula and of size.
SIZED = ("max_pool", "softmax_ptr", "mean_coo", "max_csr")
UNSIZED = ("add_pool", "dense", "gather_csr")
NAMES = ["x", "index", "ptr", "y"]
AXES = {"x": {0: "nodes"}, "index": {0: "nodes"}, "ptr": {0: "offsets"}, "y": {0: "graphs"}}


class Model(torch.nn.Module):
    def __init__(self, names=CALLS, sized=True):
        super().__init__()
        self.names, self.sized = list(names), sized

    def forward(self, x, index, ptr, y):
        results = []
        for name in self.names:
            result = CALLS[name](x, index, ptr, y, y.size(0) if self.sized else None)
            results.extend(result if isinstance(result, tuple) else [result])
        return tuple(results)


def inputs(*lengths):
    """With an unsorted index, and with ties."""
    lengths = torch.tensor(lengths)
    index, ptr = torch.repeat_interleave(lengths), torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    x = torch.randint(-4, 5, (len(index), 2)) / 2
    return x, index[torch.randperm(len(index))], ptr, torch.randn(len(lengths), 2)


def assert_follows(run, model):
    for lengths in ((4, 0, 2, 5), (1, 6), (2, 1, 1, 3, 0)):
        args = inputs(*lengths)
        assert_close(tuple(run(*args)), model(*args))


def in_onnxruntime(data):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    used = {given.name for given in session.get_inputs()}
    return lambda *args: map(
        torch.from_numpy, session.run(None, {name: arg.numpy() for name, arg in zip(NAMES, args) if name in used})
    )


def exported(model, strict):
    shapes = [{0: torch.export.Dim.AUTO}] * 4
    return torch.export.export(model, inputs(3, 2, 4), dynamic_shapes=shapes, strict=strict)


def test_a_traced_pool_counts_the_graphs_anew():
    def pools(x, batch, y):
        return nn.global_add_pool(x, batch, size=y.size(0)), nn.global_add_pool(x, batch)

    traced = torch.jit.trace(pools, (torch.ones(3), torch.tensor([0, 0, 1]), torch.ones(2)))
    results = traced(torch.tensor([1.0, 2, 3, 4]), torch.tensor([0, 1, 1, 2]), torch.ones(3))
    assert [result.tolist() for result in results] == [[1, 5, 4]] * 2


@pytest.mark.parametrize("sized", [True, False])
def test_jit_trace(sized):
    model = Model(sized=sized)
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        traced = torch.jit.trace(model, inputs(3, 2, 4), check_trace=False)
    with torch.jit.optimized_execution(False):
        assert_follows(traced, model)
        for lengths in ((1,), (0, 0)):
            args = inputs(*lengths)
            assert_close(traced(*args), model(*args))


def test_a_saved_trace_loads_without_tdgraph(tmp_path):
    model, args = Model(), inputs(4, 0, 2, 5)
    torch.jit.trace(model, inputs(3, 2), check_trace=False).save(tmp_path / "model.pt")
    torch.save(args, tmp_path / "args.pt")
    script = "import torch; torch.save(torch.jit.load('model.pt')(*torch.load('args.pt')), 'results.pt')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_close(torch.load(tmp_path / "results.pt"), model(*args))


@pytest.mark.parametrize("sized", [True, False])
def test_onnx_by_tracing(sized):
    more = ("max_pool", "mean_pool", "Pool", "softmax", "scatter_max", "scatter_logsumexp", "segment_broadcast")
    model, file = Model(SIZED if sized else UNSIZED + more, sized), io.BytesIO()
    torch.onnx.export(model, inputs(3, 2, 4), file, input_names=NAMES, dynamic_axes=AXES, dynamo=False)
    assert_follows(in_onnxruntime(file.getvalue()), model)


@pytest.mark.parametrize("sized", [True, False])
def test_export_and_onnx_from_it(sized):
    model = Model(SIZED if sized else UNSIZED, sized)
    program = exported(model, strict=False)
    assert "tdgraph" not in str([node.target for node in program.graph.nodes])
    assert_follows(program.module(), model)
    converted = torch.onnx.export(program, dynamo=True, optimize=False, verbose=False)
    assert_follows(in_onnxruntime(converted.model_proto.SerializeToString()), model)


@pytest.mark.parametrize("sized", [True, False])
def test_strict_export(sized):
    model = Model(SIZED if sized else UNSIZED, sized)
    program = exported(model, strict=True)
    assert "tdgraph" not in str([node.target for node in program.graph.nodes])
    assert_follows(program.module(), model)


def test_compile_keeps_the_kernels():
    targets = []

    def backend(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    model, args = Model(["add_pool", "softmax", "Pool", "dense", "scatter_max", "max_csr"]), inputs(3, 2, 4)
    assert_close(torch.compile(model, backend=backend, fullgraph=True)(*args), model(*args))
    assert {"tdgraph.segment_reduce.default", "tdgraph.segment_softmax.default"} <= set(targets)


def test_each_function_has_its_own_limit_of_compilations():
    x, index = inputs(3, 2)[:2]
    with torch._dynamo.config.patch(recompile_limit=1):
        for function in (scatter.scatter_sum, scatter.scatter_mean):
            compiled = torch.compile(function, backend="eager", fullgraph=True)
            assert_close(compiled(x, index, 0, dim_size=2), function(x, index, 0))


def test_symbolic_trace():
    model = Model(name for name in CALLS if not name.startswith("Pool"))  # PyG's `Aggregation` needs PyG's tracer
    traced = torch.fx.symbolic_trace(model)
    args = inputs(4, 0, 2)
    flat = [tensor for result in traced(*args) for tensor in (result if isinstance(result, tuple) else [result])]
    assert_close(tuple(flat), model(*args))
    assert nn.global_add_pool in [node.target for node in traced.graph.nodes]


def test_to_hetero():
    class Readout(torch.nn.Module):
        def __init__(self, pool, aggregation):
            super().__init__()
            self.pool, self.aggregation = pool, aggregation

        def forward(self, x, batch):
            return self.aggregation(x - self.pool(x, batch)[batch], batch).tanh()

    metadata = ["a", "b"], [("a", "to", "b"), ("b", "to", "a")]
    x, batch = (dict(zip("ab", pair)) for pair in list(zip(inputs(3, 2), inputs(1, 4)))[:2])
    ours = pyg_nn.to_hetero(Readout(nn.global_mean_pool, nn.Pool("max")), metadata)
    centred = {key: x[key] - pyg_nn.global_mean_pool(x[key], batch[key])[batch[key]] for key in "ab"}
    assert_close(ours(x, batch), sum(pyg_nn.global_max_pool(centred[key], batch[key]) for key in "ab").tanh())


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_make_fx(mode):
    model = Model(CALLS if mode == "real" else SIZED)
    graph = make_fx(model, tracing_mode=mode)(*inputs(3, 2, 4))
    args = inputs(1, 8, 0) if mode == "real" else inputs(4, 0, 2, 5)
    assert_close(graph(*args), model(*args))


def test_fake_and_meta_tensors():
    model, args = Model(), inputs(3, 2, 4)
    with FakeTensorMode() as mode:
        fake = model(*map(mode.from_tensor, args))
    for results in (fake, model(*(arg.to("meta") for arg in args))):
        assert [(result.shape, result.dtype) for result in results] == [
            (result.shape, result.dtype) for result in model(*args)
        ]


@pytest.mark.parametrize("mapped", [(0, None, None, 0), (None, 0, 0, None), (0, 0, 0, 0)])
def test_vmap_is_a_loop(mapped):
    model, samples = Model(), [inputs(3, 2, 4), inputs(0, 8, 1)]
    samples[1] = [first if dim is None else second for first, second, dim in zip(*samples, mapped)]
    stacked = [pair[0] if dim is None else torch.stack(pair) for pair, dim in zip(zip(*samples), mapped)]
    expected = tuple(map(torch.stack, zip(*(model(*sample) for sample in samples))))
    assert_close(torch.vmap(model, mapped)(*stacked), expected)


def test_vmap_over_the_index_of_a_scatter():
    def call(index):
        return scatter.scatter_sum(torch.tensor([1.0, 2, 4]), index, dim_size=2)

    assert torch.vmap(call)(torch.tensor([[0, 0, 1], [1, 0, 1]])).tolist() == [[3, 4], [2, 5]]


@pytest.mark.parametrize("name", [name for name in CALLS if name != "integers"])
def test_grad_jvp_functionalize_and_checkpoint(name):
    x, index, ptr, y = inputs(3, 0, 4)
    x = x + torch.rand_like(x) * ("std" in name or "mul" in name)  # where a tie or a zero has no slope

    def loss(x, y):
        return Model([name], sized=False)(x, index, ptr, y)[0].sin().sum() + x.sum() + y.sum()

    leaves = x.clone().requires_grad_(), y.clone().requires_grad_()
    expected = torch.autograd.grad(loss(*leaves), leaves)
    assert_close(torch.func.grad(loss, (0, 1))(x, y), expected)
    assert_close(torch.autograd.grad(checkpoint(loss, *leaves, use_reentrant=False), leaves), expected)
    assert_close(torch.func.functionalize(loss)(x, y), loss(x, y))
    if name == "scatter_mul":
        with pytest.raises(NotImplementedError, match="forward-mode"):
            torch.func.jvp(loss, (x, y), (x, y))
    elif name != "scatter_std":  # the root of an empty group has no slope
        slope = (expected[0] * x).sum() + (expected[1] * y).sum()
        assert_close(torch.func.jvp(loss, (x, y), (x, y))[1], slope, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_changes_nothing(dtype):
    x, index, ptr, y = inputs(3, 0, 4)
    args = x.to(dtype), index, ptr, y.to(dtype)
    with torch.autocast("cpu", torch.bfloat16):
        results = Model()(*args)
    assert_close(results, Model()(*args))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int8, torch.bool])
def test_the_conventions_hold_in_a_trace(dtype):
    x = torch.tensor([100, 100, 100, -math.inf, -math.inf, 1, math.nan, math.inf, 0])[:, None]
    x, index = (
        (x if dtype.is_floating_point else x.nan_to_num(0, 0, 0)).to(dtype),
        torch.tensor([0] * 3 + [2, 2, 3, 3, 4, 4]),
    )
    traced = torch.jit.trace(lambda x, index: POOL(x, index), (x, index), check_trace=False)
    assert_close(traced(x, index), POOL(x, index), equal_nan=True)


@pytest.mark.parametrize("ptr", [[0, 3, 2, 4], [0, 1, 2, 5], [-1, 1, 2, 4]])
def test_bad_offsets_raise_in_a_trace(ptr):
    traced = torch.jit.trace(lambda x, ptr: ops.segment_reduce(x, ptr), (torch.ones(4), torch.tensor([0, 4])))
    with pytest.raises(RuntimeError, match="out of bounds"):
        traced(torch.ones(4), torch.tensor(ptr))
