"""What only a GPU shows: the order of streams, the life of memory, waits of the host, and CUDA graphs."""

import copy
import io
import json
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader as PygLoader

from tdgraph import DataLoader, GraphBatch, collate
from tests.graphs import assert_same_value, random_edges

pytestmark = pytest.mark.gpu


def graphs(count=64, nodes=12, width=6):
    def one(number):
        rows, edges = nodes + number % 4, 30 + number % 3
        x, edge_attr = torch.randn(rows, width), torch.randn(edges, 3)
        return Data(x=x, edge_index=random_edges(edges, rows), edge_attr=edge_attr, y=torch.tensor([number]))

    return [one(number) for number in range(count)]


def occupy(cycles=10**9):
    """Keeps the current stream busy, by default for about half a second. The event marks the end of that."""
    torch.cuda._sleep(cycles)
    return torch.cuda.current_stream().record_event()


def waits(step):
    """Whether `step` waits for earlier work. torch's sync debug mode misses a copy from pageable memory."""
    for _ in range(4):  # compiles the kernels, and fills the allocators' pools
        step()
    torch.cuda.synchronize()
    end = occupy()
    step()
    waited = end.query()
    torch.cuda.synchronize()
    return waited


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


@pytest.mark.parametrize("workers", [0, 2])
def test_no_batch_is_overwritten_while_the_gpu_lags(workers):
    data, names, got = graphs(200), ("x", "edge_index", "batch"), []
    for batch in DataLoader(collate(data), 10, device="cuda", num_workers=workers):
        occupy(2 * 10**7)
        got.append([batch[name].clone() for name in names])
    expected = [[batch[name] for name in names] for batch in PygLoader(data, 10)]
    assert_same_value([[tensor.cpu() for tensor in tensors] for tensors in got], expected)


def test_later_epochs_reserve_no_more_memory():
    loader = DataLoader(collate(graphs(16, nodes=4096, width=512)), 4, device="cuda")  # 32 MiB a batch
    torch.cuda.empty_cache()
    before, reserved = torch.cuda.memory_reserved(), []
    for _ in range(16):
        for _ in loader:
            torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved() - before)
    assert reserved[-1] <= reserved[1] + (80 << 20), reserved


def test_a_saved_slice_leaves_out_the_other_graphs():
    whole = collate(graphs(1000, width=64))
    assert len(saved(whole.to("cuda")[:2])) < 2 * len(saved(whole[:2]))


@pytest.mark.parametrize(
    "move",
    [
        lambda batch: batch.to("cuda", non_blocking=True).edge_attr,
        lambda batch: batch.edge_attr.to("cuda", non_blocking=True),
    ],
    ids=["batch", "field"],
)
def test_a_pinned_block_outlives_its_copy(move):
    source = collate(graphs())
    other = source.clone()
    other.edge_attr.zero_()
    # Fills the pools: a new allocation could wait for the GPU, and so hide the fault.
    warm = [move(pinned) for pinned in [source.consolidate(pin_memory=True) for _ in range(6)]]
    del warm
    torch.cuda.synchronize()
    pinned = source.consolidate(pin_memory=True)
    occupy()
    moved = move(pinned)
    del pinned
    successors = [other.consolidate(pin_memory=True) for _ in range(6)]  # one takes the block, if it is free
    assert torch.equal(moved.cpu(), source.edge_attr)
    assert not any(successor.edge_attr.any() for successor in successors)


@pytest.mark.parametrize("workers", [0, 1])
def test_pin_memory_pins_every_field(workers):
    batch = next(iter(DataLoader(graphs(), 8, follow_batch=["x"], pin_memory=True, num_workers=workers)))
    assert "x_batch" in batch and [name for name, value in batch if not value.is_pinned()] == []


def test_a_delivered_batch_can_be_saved_copied_and_taken_apart():
    data = graphs(8)
    (batch,), expected = DataLoader(data, 8, device="cuda"), Batch.from_data_list(data)
    assert_same_value(torch.load(io.BytesIO(saved(batch)), weights_only=False).cpu(), expected)
    assert_same_value(copy.deepcopy(batch).cpu(), expected)
    assert_same_value(batch[5].cpu(), data[5])


def test_a_delivered_field_can_be_sent_to_another_process(tmp_path):
    try:
        ForkingPickler.dumps(torch.ones(1, device="cuda"))
    except RuntimeError:
        pytest.skip("this machine cannot share CUDA memory")
    data = graphs(8)
    (batch,) = DataLoader(data, 8, device="cuda")
    torch.cuda.synchronize()
    other = torch.multiprocessing.get_context("spawn").Process(target=torch.save, args=(batch.y, tmp_path / "y.pt"))
    other.start()
    other.join()
    assert other.exitcode == 0 and torch.load(tmp_path / "y.pt").tolist() == list(range(8))


def test_the_default_device_may_be_the_gpu():
    data = graphs(8)
    packed = collate(data)
    with torch.device("cuda"):
        (batch,) = DataLoader(packed, 8, device="cuda")
    assert batch.x.is_cuda
    assert_same_value(batch.cpu(), Batch.from_data_list(data))


def test_random_transforms_and_the_loop_draw_in_pygs_order():
    class Noise(torch.utils.data.Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, at):
            return Data(x=torch.rand(2, 1))

    def draws(loader):
        torch.manual_seed(1)
        return [(batch.x.cpu(), torch.rand(())) for batch in loader]

    assert_same_value(draws(DataLoader(Noise(), 3, device="cuda")), draws(PygLoader(Noise(), 3)))


def test_a_wait_is_noticed():
    x = torch.ones(1, device="cuda")
    assert waits(x.item) and not waits(x.neg)


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"pad_to": {"nodes": 4096, "edges": 8192, "graphs": 9}},
        {"pad_to": {"nodes": 100_000, "edges": 200_000, "graphs": 9}},  # CUDA treats large copies differently
    ],
    ids=["shuffled", "padded", "padded a lot"],
)
def test_a_data_set_on_the_gpu_is_loaded_without_waiting(options):
    epoch = iter(DataLoader(collate(graphs(200)).to("cuda"), 8, **options))
    assert not waits(lambda: [next(epoch) for _ in range(4)])


def test_batches_are_sent_without_waiting():
    epoch = iter(DataLoader(collate(graphs()), 8, follow_batch=["edge_attr"], device="cuda"))
    assert not waits(lambda: next(epoch))


@pytest.mark.parametrize("pin_memory", [False, True])
def test_labels_beside_the_graphs_are_sent_without_waiting(pin_memory):
    pairs = [(graph, torch.tensor(0.5)) for graph in graphs()]
    epoch = iter(DataLoader(pairs, 8, device="cuda", pin_memory=pin_memory))
    assert not waits(lambda: next(epoch))
    assert next(epoch)[1].is_cuda


@pytest.mark.parametrize(
    "use",
    [lambda b: b[3:50].edge_index, lambda b: b[[7, 2]].batch, lambda b: b.to_pyg(), lambda b: b.pool("x")],
    ids=["slice", "choice", "to_pyg", "pool"],
)
def test_a_batch_is_used_without_waiting(use):
    batch = collate(graphs()).to("cuda")
    assert not waits(lambda: use(batch))


def test_a_damaged_edge_is_an_error_on_the_gpu_too(tmp_path):
    data = graphs(8)
    collate(data).save(tmp_path)
    fields = json.loads((tmp_path / "meta.json").read_text())["tdgraph"]["fields"]
    (name,) = (field["values"] for field in fields if field["key"] == [None, "edge_index"])
    with open(tmp_path / f"{name}.memmap", "r+b") as file:
        file.write(data[0].num_nodes.to_bytes(8, "little"))  # the first node of the next graph
    with pytest.raises(ValueError, match="edge_index"):
        list(DataLoader(GraphBatch.load(tmp_path).to("cuda"), 4))


def test_to_pyg_in_a_cuda_graph():
    data, side, graph = graphs(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    batch = collate(data).to("cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        batch.to_pyg()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        captured = batch.to_pyg()
    # These take the place of any host memory that the capture read and then freed.
    litter = [np.full(len(data) + 1, -1) for _ in range(1000)]
    litter += [torch.full((2**power,), -1).pin_memory() for power in range(12) for _ in range(8)]
    graph.replay()
    assert_same_value(captured.cpu(), Batch.from_data_list(data))
