"""What workers cost, and what they leave behind."""

import io
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch_geometric.data import Data

from tdgraph import DataLoader, collate
from tests.graphs import A, B, InMemory, molecule, molecules

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def shared_blocks():
    return [
        line.split()[0]
        for line in Path("/proc/self/maps").read_text().splitlines()
        if "/torch_" in line and "shm" in line
    ]


@pytest.mark.parametrize("source", [list, InMemory])
def test_one_block_a_batch_with_independent_fields(source):
    before = len(shared_blocks())
    batches = list(DataLoader(source([molecule(nodes=50) for _ in range(20)]), 5, num_workers=1))
    assert len(shared_blocks()) == before + len(batches)
    batch, weight = batches[0], torch.ones(4, requires_grad=True)
    loss = (batch.x * weight).sum()
    batch.pos.add_(1)  # would fail the backward pass, if the fields shared a version counter
    loss.backward()
    torch.testing.assert_close(weight.grad, batch.x.sum(0))
    torch.save(batch.to_dict(), file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()))["edge_index"], batch.edge_index)


def test_a_small_field_does_not_keep_its_batch_alive():
    before, graphs = len(shared_blocks()), [molecule(at, nodes=500) for at in range(8)]
    kept = [(batch.y, batch.ptr, batch.edge_index) for batch in DataLoader(InMemory(graphs), 2, num_workers=1)]
    assert len(shared_blocks()) == before and kept[-1][0].tolist() == [6, 7]


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (lambda: A(w=torch.ones(2, requires_grad=True)), "'w' requires a gradient"),
        (lambda: A(lock=threading.Lock()), "'lock' cannot be pickled"),
        (lambda: (A(), Data(rule=[lambda: 1], num_nodes=1)), "'rule' cannot be pickled"),
    ],
)
def test_what_cannot_leave_a_worker_is_named(sample, message):
    with pytest.raises(RuntimeError, match=message):
        list(DataLoader([sample()] * 2, 2, num_workers=1, timeout=60))


@pytest.mark.parametrize("source", [list, collate])
def test_persistent_workers_follow_an_edit(source):
    dataset = source([A(), B()])
    loader = DataLoader(dataset, 2, num_workers=1, persistent_workers=True)

    def epoch():
        return [batch.num_nodes for batch in loader], {child.pid for child in multiprocessing.active_children()}

    first = epoch()
    assert epoch() == first
    dataset[0] = B()
    assert (first[0], epoch()[0]) == ([5], [6])


def private_kib(pid):
    fields = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(int(fields[name].split()[0]) for name in ("RssAnon", "RssShmem"))


def test_memory_stays_flat():
    """Under 160 KiB an epoch, over so many that the 8 MB by which the worker's heap swings do not matter."""
    graphs = [molecule(nodes=2000) for _ in range(100)]  # 8 MB an epoch
    loader = DataLoader(InMemory(graphs), 10, True, num_workers=1, persistent_workers=True, batch_transform=len)
    children, used = Path(f"/proc/self/task/{os.getpid()}/children"), []
    others = set(children.read_text().split())
    for _ in range(205):
        list(loader)
        (worker,) = set(children.read_text().split()) - others
        used.append((private_kib("self") + private_kib(worker), len(os.listdir("/proc/self/fd"))))
    assert used[-1][0] - used[4][0] < 200 * 160 and used[-1][1] <= used[4][1] + 2


def test_an_error_arrives_with_its_cause():
    def failing(graph):
        try:
            return graph.x[100]
        except IndexError as error:
            raise LookupError("the transform failed") from error

    with pytest.raises(LookupError, match="(?s)index 100 is out of bounds.*in failing.*the transform failed"):
        list(DataLoader(InMemory(molecules(), failing), 4, num_workers=1))


# One interpreter forks a training process for each way to interrupt, since importing takes far longer than the test.
SCRIPT = """
import itertools, multiprocessing, os, signal, time
from tdgraph import DataLoader
from tests.graphs import InMemory, molecules
signal.signal(signal.SIGINT, signal.default_int_handler)
for send in (os.kill, os.killpg):
    reader, writer = os.pipe()
    if not (main := os.fork()):
        os.setsid()
        signal.alarm(120)
        endless = itertools.repeat([0, 1, 2])
        for step, batch in enumerate(DataLoader(InMemory(molecules()), batch_sampler=endless, num_workers=2)):
            if step == 5:
                os.write(writer, " ".join(str(child.pid) for child in multiprocessing.active_children()).encode())
    os.close(writer)
    workers = os.read(reader, 100).decode().split()
    time.sleep(0.1)
    send(main, signal.SIGINT)
    status = os.waitstatus_to_exitcode(os.waitpid(main, 0)[1])
    print(status, len(workers), [pid for pid in workers if os.path.exists(f"/proc/{pid}")], flush=True)
"""


def test_ctrl_c_leaves_no_process():
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert result.stdout.splitlines() == [f"{-signal.SIGINT} 2 []"] * 2, result.stderr
    assert result.stderr.count("KeyboardInterrupt") >= 2
