"""`to_dense_adj` under a tracer."""

import pytest
import torch

from tdgraph import nn


@pytest.mark.parametrize("batch", [[0, 1, 1], [1, 1, 0]], ids=["an edge between graphs", "unsorted"])
def test_a_compiled_to_dense_adj_refuses_what_the_eager_one_does(batch):
    compiled = torch.compile(nn.to_dense_adj, backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="must be sorted, and 'edge_index' must not join"):
        compiled(torch.tensor([[0], [1]]), torch.tensor(batch), max_num_nodes=2, batch_size=2)
