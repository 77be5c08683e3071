"""The capture itself."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tdgraph
from tdgraph.graphed.cuda_graphs import CudaGraphs
from tests.graphed.models import MODELS, gin
from tests.graphed.test_loops import heads
from tests.graphed.test_models import train_both
from tests.replays import Calling, assert_same, assert_same_state, batches, entries, replays, twins

pytestmark = pytest.mark.gpu


def on_gpu(data, dtype=torch.float64):
    return [batch.apply(lambda x: x.to("cuda", dtype if x.is_floating_point() else None)) for batch in data]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_as_the_plain_one(name):
    train_both(*twins(MODELS[name]().double().cuda(), "captured"), on_gpu(batches(3, 8) + batches(2, 20)))


@pytest.mark.parametrize("name", ["virtual_node", "gat", "gps", "transformer", "recurrent"])
@pytest.mark.parametrize("variant", ["plain", "fused", "compiled"])
def test_float32(name, variant):
    plain, mine = twins(MODELS[name]().cuda(), "captured", compile=variant == "compiled")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        train_both(
            plain, tdgraph.nn.fuse(mine) if variant == "fused" else mine, on_gpu(batches(4), torch.float32), 2e-3
        )


def test_several_forward_passes_and_losses_that_ignore_outputs():
    plain, mine = twins(heads().double().cuda(), "captured")
    for rows, names in enumerate(["a", "a", "b", "a b", "apart", "a", "b"], 5):
        inputs = [torch.randn(count, 4, dtype=torch.float64, device="cuda") for count in (rows, 10 * rows)]
        for model in (plain, mine):
            outs = list(map(model, inputs))
            sum(out[name].sin().sum() for out in outs for name in names.split()).backward()
        assert_same_state(mine, plain)
    assert replays(mine) == 12


def test_a_bad_index_does_no_harm_in_a_replay():
    """The plain call that would follow is left out, since it would end the process's use of the GPU."""
    model, data = tdgraph.capture(gin().double().cuda()), on_gpu(batches(4))
    for batch in data[:3]:
        model(batch).sum().backward()
    data[3].edge_index[0, 0], state = 10**9, {name: value.clone() for name, value in model.state_dict().items()}
    model.forward.replayer.function = lambda batch: "plain"
    assert model(data[3]) == "plain"
    assert_same(model.state_dict(), state, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_drops_the_same_weights_in_both_passes(dtype):
    """The result is linear in the values, so their gradient gives it back."""

    def forward(_, query, value):
        return F.scaled_dot_product_attention(query, query, value, dropout_p=0.5)

    model, outs = tdgraph.capture(Calling(forward), "captured"), []
    for rows in (9, 11, 10, 10, 10):
        query, value = torch.ones(2, 2, rows, 8, dtype=dtype, device="cuda"), torch.rand(2, 2, rows, 8, device="cuda")
        outs.append(model(query, value := value.to(dtype).requires_grad_()))
        outs[-1].sum().backward()
        assert_same((value.grad * value).float().sum(), outs[-1].float().sum(), 0.01)
    assert replays(model) == 3


def test_dropout_autocast_and_a_train_step():
    model = nn.Sequential(gin(), nn.Dropout(0.5), nn.Linear(4, 1)).cuda()
    optimizer, (batch,) = torch.optim.Adam(model.parameters(), 0.0), on_gpu(batches(1, 20), torch.float32)
    step = tdgraph.TrainStep(model, lambda out, b: F.mse_loss(out, b.y), optimizer, autocast=torch.bfloat16)
    losses = [step(batch).item() for _ in range(8)]
    assert len(set(losses)) > 5 and replays(step) == 6
    optimizer.param_groups[0]["lr"] = 0.02
    assert sum(step(batch).item() for _ in range(200)) / 200 < sum(losses) / 8


def test_capacities_share_their_memory_and_give_it_back():
    model = tdgraph.capture(nn.Sequential(*(nn.Linear(256, 256) for _ in range(20))).cuda())
    reserved = []
    for rows in [20_000, 20_001, 20_002] + [15_000] * 20 + [10_000] * 20:
        model(torch.randn(rows, 256, device="cuda")).sum().backward()
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    assert len(entries(model)[0].variants[0].capacities.runners) == 3 and reserved[-1] < 1.4 * reserved[2]
    tdgraph.capture(model, "eager")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 0.5 * reserved[2]


def test_a_function_that_waits_is_never_captured():
    graphs, x = CudaGraphs(torch.device("cuda", 0)), torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="synchroniz"):
        graphs.warm_up(x.nonzero)
    assert torch.cuda.get_sync_debug_mode() == 0
