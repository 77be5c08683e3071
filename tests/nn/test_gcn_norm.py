"""GCN's normalization of edges without weights, which has a kernel on the CPU."""

import pytest
import torch
from torch_geometric import nn as pyg

from tdgraph import nn


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize("improved", [False, True])
@pytest.mark.parametrize("count", [0, 40])
def test_equal_to_pyg_with_repeated_loops_and_lone_nodes(device, flow, improved, count):
    plain, fused = (kind(3, 4, improved, flow=flow).to(device, torch.float64) for kind in (pyg.GCNConv, nn.GCNConv))
    fused.load_state_dict(plain.state_dict())
    x, index = torch.randn(8, 3, dtype=torch.float64, device=device), torch.randint(6, (2, count), device=device)
    index[:, :3] = 2
    torch.testing.assert_close(fused(x, index), plain(x, index))


@pytest.mark.parametrize("node", [-1, 3])
@pytest.mark.parametrize("end", [0, 1])
def test_an_edge_outside_is_named(node, end):
    index = torch.tensor([[0, 1], [1, 2]])
    index[end, 1] = node
    with pytest.raises(IndexError, match=f"holds {node} at edge 1"):
        nn.GCNConv(2, 2)(torch.ones(3, 2), index)
