"""What can be known without a GPU: the calls that CUDA would choose, and that a static graph never waits for one."""

import pytest
import torch

import tdgraph
from tdgraph.static import attention
from tdgraph.static.graph import Value, as_list
from tests.graphed.models import MODELS
from tests.replays import assert_same, batches, entries

# On a GPU these wait for the host, always or when a tensor stands in for a number.
WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "embedding_dense_backward", "bincount", "_unique2"}


def waits(node):
    has_mask = any(index and index.dtype is torch.bool for index in as_list(node.args.get("indices")))
    takes_tensor = node.name in ("masked_fill", "index_fill", "fill") and isinstance(node["value"], Value)
    accumulates = node.name == "index_put" and node["accumulate"]
    return node.name in WAITING or takes_tensor or accumulates or (node.name in ("index", "index_put") and has_mask)


@pytest.mark.parametrize("name", ["virtual_node", "gps", "sort_pool", "diff_pool", "coalesced"])
def test_a_static_graph_holds_no_host_tensor_and_never_waits(name):
    """It is built for the meta device, on which reading a value is an error, and a host tensor would stand out."""
    model = tdgraph.capture(MODELS[name]().double(), "padded")
    for batch in batches(2):
        model(batch)
    (variant,) = entries(model)[0].variants
    recording, capacities = variant.recording, variant.capacities.runners[0].program.capacities
    recording.device = torch.device("meta")
    program = tdgraph.static.program.Program(recording, capacities)
    values = [*program.constants, *(value for node in program.graph.nodes for value in node.inputs)]
    assert {value.device.type for value in values} == {"meta"}
    assert not [node for node in program.graph.nodes if waits(node)]


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_the_calls_of_cuda_s_attention_kernel_fit_its_schemas(dropout):
    query, key = torch.empty(2, 3, 5, 8, device="meta"), torch.empty(2, 3, 7, 8, device="meta")
    bias = torch.empty(2, 1, 1, 7, device="meta")
    results = attention._forward(query, key, key, bias, dropout, 0.3)
    layouts = lambda tensors: [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]  # noqa: E731
    assert layouts(results) == layouts(attention._shapes(query, key, key))
    gradients = attention.attention.backward(query, query, key, key, bias, *results, dropout, 0.3)
    assert [gradient.shape for gradient in gradients] == [query.shape, key.shape, key.shape]


def test_attention_with_dropout_is_never_merged_with_its_twin():
    assert torch.Tag.nondeterministic_seeded in torch.ops.tdgraph.dense_attention_with_dropout.default.tags


def test_a_bias_is_aligned_without_a_change():
    bias, query = torch.randn(2, 1, 1, 7), torch.empty(2, 3, 5, 8)
    aligned = attention.attention._aligned(bias, query)
    assert_same(aligned, bias.expand(2, 3, 5, 7))
    assert all(stride % 16 == 0 for stride in aligned.stride()[:3])
