"""`GPSConv` against PyG's."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch_geometric import nn as pyg

import tdgraph.nn as fused
from tdgraph.nn import explain, fuse
from tests.nn.layers import derivatives, inputs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize(
    "options", [{}, {"norm": "layer_norm", "attn_kwargs": {"bias": False}}, {"norm": None, "conv": None}], ids=str
)
def test_gps(options):
    theirs = pyg.GPSConv(4, **{"conv": pyg.GCNConv(4, 4), "heads": 2, **options}).double()
    ours, (x, index), batch = fuse(copy.deepcopy(theirs)), inputs(""), torch.tensor([0, 0, 0, 2, 3, 3, 3, 3])
    assert type(ours) is fused.GPSConv and "not fused" not in explain(ours)
    for given in (batch, None):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            expected = derivatives(lambda *arguments, given=given: theirs(*arguments, given), x, index, owner=theirs)
        assert_close(
            derivatives(lambda *arguments, given=given: ours(*arguments, given), x, index, owner=ours), expected
        )
    assert_close(ours.state_dict(), theirs.state_dict())
    with pytest.raises(ValueError, match="sorted"):
        ours(x, index, batch.flip(0))
    if "norm" not in options:
        torch.compiler.reset()
        assert_close(torch.compile(ours, fullgraph=True, backend="aot_eager")(x, index, batch), theirs(x, index, batch))
        assert "PerformerAttention" in explain(fused.GPSConv(4, None, attn_type="performer"))


def test_gps_with_a_residual_in_place_hooks_and_export():
    theirs, (x, index) = pyg.GPSConv(4, None, heads=2).double().eval(), inputs("")
    theirs.attn.out_proj.register_forward_hook(lambda *given: 2 * given[2])
    ours, hidden = fuse(copy.deepcopy(theirs)), x * 1
    hidden += ours(hidden, index)
    assert_close(*(torch.autograd.grad(out.sin().sum(), x) for out in (hidden, x + theirs(x, index))))
    assert_close(torch.export.export(ours, (x.detach(), index)).module()(x, index), theirs(x, index))
    ours.attn.register_full_backward_hook(lambda *_: None)
    assert "has hooks" in explain(ours)
