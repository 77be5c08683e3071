"""What the tests of `capture` share: a plain twin to compare with, poison for padding, and a stand-in CUDA graph."""

import contextlib
import copy
import math

import pytest
import torch
from torch_geometric.data import Batch, Data

import tdgraph
from tdgraph.graphed import replayer, runner
from tdgraph.static.padder import Padder


class Calling(torch.nn.Module):
    """A model whose forward is `function(self, *args)`, with these attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def entries(captured):
    found = captured._replayer if isinstance(captured, tdgraph.TrainStep) else captured.forward.replayer
    return list(found.entries.values())


def replays(captured):
    return sum(entry.replays for entry in entries(captured))


def recordings(captured):
    return sum(entry.recordings for entry in entries(captured))


def twins(model, mode="padded", **options):
    """The plain model, and a captured copy."""
    return model, tdgraph.capture(copy.deepcopy(model), mode, **options)


def assert_same(mine, plain, tolerance=1e-9):
    torch.testing.assert_close(mine, plain, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_same_state(mine, plain, tolerance=1e-9):
    """Parameters, buffers and gradients, of which the same ones must be None."""
    assert_same(mine.state_dict(), plain.state_dict(), tolerance)
    assert_same(*([parameter.grad for parameter in model.parameters()] for model in (mine, plain)), tolerance)


def graph(nodes, generator, width=4):
    edges = int(torch.randint(nodes, 3 * nodes, (), generator=generator))
    return Data(
        x=torch.randn(nodes, width, generator=generator, dtype=torch.float64),
        z=torch.randint(5, (nodes, 3), generator=generator),
        pos=torch.randn(nodes, 3, generator=generator, dtype=torch.float64),
        edge_index=torch.randint(nodes, (2, edges), generator=generator),
        edge_attr=torch.randn(edges, width, generator=generator, dtype=torch.float64),
        y=torch.randn(1, 1, generator=generator, dtype=torch.float64),
    )


def graphs(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [graph(int(torch.randint(3, 10, (), generator=generator)), generator) for _ in range(count)]


def batches(count, size=5, seed=0):
    """The last is shorter."""
    data = graphs(count * size - 2, seed)
    return [Batch.from_data_list(data[at : at + size]) for at in range(0, len(data), size)]


def _garbage(dtype):
    return math.nan if dtype.is_floating_point else True if dtype is torch.bool else torch.iinfo(dtype).max // 3


@contextlib.contextmanager
def poisoned_padding():
    """Each input, gradient and result of a rule gets NaN or a huge integer for padding, unless that is promised to
    be zero. A broken promise spoils the whole tensor. Yields the names of the rules that ran.
    """
    applied, apply, run = set(), Padder.apply, tdgraph.static.program._run
    promised = set()

    def running(pad, recording, nodes):
        promised.update(recording.zeroed - recording.to_zero)
        run(pad, recording, nodes)

    def applying(pad, node):
        apply(pad, node)
        applied.add(node.name)
        for value in filter(None, node.outputs):
            if (padding := pad.padding_of(value.shape)) is not None and value in promised:
                pad.tensors[value] = pad[value].masked_fill(((pad[value] != 0) & padding).any(), _garbage(value.dtype))
            elif padding is not None and not value.dtype.is_complex:
                pad.tensors[value] = pad[value].masked_fill(padding, _garbage(value.dtype))

    def filling(self, *args):
        for buffer in (*self._inputs.values(), *self._tangents.values()):
            buffer.fill_(_garbage(buffer.dtype))
        return forward(self, *args)

    forward = runner.Runner.forward
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tdgraph.static.program, "_run", running)
        patch.setattr(Padder, "apply", applying)
        patch.setattr(runner.Runner, "forward", filling)
        yield applied


class TapeGraphs:
    """Stands in for `CudaGraphs` on the CPU, with their hazards: results have fixed memory, arguments are those of the
    capture, and a forward replay spoils what the graphs of every other capture have left.
    """

    def __init__(self, device):
        self.results, self.captures = [], 0

    @staticmethod
    def serves(device):
        return True

    def warm_up(self, function):
        with torch.random.fork_rng():
            function()
        self.captures += 1

    def capture(self, function):
        with torch.random.fork_rng():
            results = [result.clone() for result in function()]
        self.results.append((capture := self.captures, results))

        def replay():
            fresh = [result.clone() for result in function()]
            for other, tensors in self.results:
                for tensor in tensors if other != capture else ():
                    tensor.data.fill_(_garbage(tensor.dtype))
            for result, value in zip(results, fresh):
                result.data.copy_(value)

        return replay, results


@contextlib.contextmanager
def tape_graphs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replayer, "CudaGraphs", TapeGraphs)
        yield
