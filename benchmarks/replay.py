"""What decides the speed of a replay on a GPU, as far as a CPU can measure it."""

import copy
import functools
import itertools
import re
import statistics
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tdgraph
from benchmarks.headline import measure, with_pyg, with_tdgraph
from benchmarks.memory import peak_bytes
from benchmarks.models import cases
from benchmarks.pipelines.common import shuffled
from benchmarks.pipelines.measuring import train
from benchmarks.timing import Table, times

FREE = ("empty", "_unsafe_view", "_local_scalar_dense", "lift_fresh", "unsafe_split")


class Launches(TorchDispatchMode):
    """Counts the operator calls that compute something. One of tdgraph's counts as one, as one of torch's does."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += not (op.is_view or any(name in op.name() for name in FREE))
        return op(*args, **kwargs or {})


def launches(model, case):
    """Of a forward and a backward pass, with the loss."""
    for batch in list(tdgraph.DataLoader(case.graphs, case.batch_size))[:3] * 2:
        model.zero_grad()
        with Launches() as counter:
            case.loss_fn(model(batch), batch).backward()
    return counter.count


def count_launches(datasets, settings):
    table, ratios = Table("Calls that launch a kernel, in a forward and a backward pass"), []
    for case in cases(datasets, settings, 3, width=16):
        plain, ours = launches(case.model, case), launches(tdgraph.capture(copy.deepcopy(case.model), "padded"), case)
        ratios.append(ours / plain)
        table.add({"model": case.name, "PyG": plain, "capture": ours, "ratio": times(ratios[-1])})
    table.note = f"Geometric mean: {times(statistics.geometric_mean(ratios))}"
    return table


class IdleGraphs:
    """Stands in for CUDA graphs whose replay takes the host no time. The results stay those of the capture."""

    def __init__(self, device):
        pass

    serves = staticmethod(lambda device: True)

    def warm_up(self, function):
        pass

    def capture(self, function):
        results = function()
        return lambda: results, results  # the replay keeps their memory allocated, as a graph's pool does


def host_time(datasets, settings):
    """At a width of 1, nearly all of PyG's step is Python and dispatch."""
    table = Table("The host's time for a step at a width of 1, with the graphs' own run left out (ms)")
    for case in itertools.islice(cases(datasets, settings, settings.pick(32, 5), width=1), settings.pick(2, 1)):
        with mock.patch("tdgraph.graphed.replayer.CudaGraphs", IdleGraphs):
            loader, step = with_pyg(case, "cpu")
            sides = {"PyG": (loader, step), "PyG without its loader": (list(loader), step)}
            sides |= {
                name: with_tdgraph(case, "cpu", name == "TrainStep", "captured") for name in ("capture", "TrainStep")
            }
            for side in sides.values():
                train(*side), train(*side)
            epochs = {name: functools.partial(train, *side) for name, side in sides.items()}
            ms = {name: 1000 * spent / len(loader) for name, spent in settings.compare(epochs).items()}
        assert "were plain" not in sides["TrainStep"][1].explain()
        table.add({"model": case.name, **ms, "TrainStep, of PyG": f"{ms['TrainStep'] / ms['PyG']:.1%}"})
    return table


def padding(datasets, settings):
    """The capacities depend on the batches alone, so the smallest model will do."""
    table = Table(f"Padding in an epoch of shuffled {datasets.label('hiv')}")
    case, graphs = next(cases(datasets, settings, 1, width=1)), datasets.open("hiv")
    for size in settings.pick((32, 128, 512), (16,)):
        model = tdgraph.capture(copy.deepcopy(case.model), "padded")
        with torch.no_grad():
            for batch in tdgraph.DataLoader(graphs, size, **shuffled()):
                model(batch)
        text = tdgraph.nn.explain(model)
        table.add({"batch": size, "capacities": text.count("["), "adds": re.search(r"adds (\S+%)", text)[1]})
    return table


def peak(case, build):
    """Of two epochs from the start, with the recording and all capacities."""
    return peak_bytes(lambda: [train(*side) for side in [build(case, "cpu")] * 2]) / 2**20


def on_the_cpu(datasets, settings):
    """Of the first models only, since GPS takes minutes to compile."""
    table = Table('"padded" beside the plain loop on the CPU, both with tdgraph\'s loader (ms an epoch)')
    for case in itertools.islice(cases(datasets, settings, settings.pick(8, 5), width=64), settings.pick(3, 1)):
        modes = {"plain": {"mode": "eager"}, '"padded"': {}} | settings.pick({"compiled": {"compile": True}}, {})
        builds = {name: functools.partial(with_tdgraph, whole_step=False, **options) for name, options in modes.items()}
        ms = measure({name: build(case, "cpu") for name, build in builds.items()}, settings)
        gains = {f"gain, {name}": times(ms["plain"] / ms[name]) for name in list(ms)[1:]}
        memory = {f"MiB, {name}": peak(case, builds[name]) for name in list(ms)[:2]}
        table.add({"model": case.name, **ms, **gains, **memory})
    return table


PARTS = {"launches": count_launches, "host": host_time, "padding": padding, "cpu": on_the_cpu}


def run(datasets, settings, parts=PARTS):
    for part in parts:
        yield PARTS[part](datasets, settings)
