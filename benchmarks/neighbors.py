"""Neighbour search, beside vesin, SciPy's k-d tree, `torch.cdist` and torch-cluster."""

import functools
import importlib.util
import itertools
import math

import numpy as np
import torch

from benchmarks.data import offsets, sizes
from benchmarks.timing import Table, times
from tdgraph import neighbors
from tdgraph.ops.fps import padded_farthest_points
from tdgraph.ops.periodic import NO_CAP, padded_periodic_edges
from tdgraph.ops.search import padded_search
from tdgraph.ops.triplets import padded_triplets

DENSITY = 0.08  # atoms in a cubic ångström, as in a typical crystal


def crystals(count, atoms, device="cpu"):
    cell = (torch.eye(3) + 0.1 * torch.randn(count, 3, 3)).double() * (atoms / DENSITY) ** (1 / 3)
    pos = (torch.rand(count, atoms, 3).double() @ cell).flatten(0, 1)
    return [each.to(device) for each in (pos, cell, torch.ones(3, dtype=torch.bool), torch.arange(count + 1) * atoms)]


def periodic(settings):
    import vesin

    table, finder = (
        Table("Periodic neighbours at 5 Å (ms)"),
        vesin.NeighborList(cutoff=5.0, full_list=True, n_threads=1),
    )
    for count, atoms in settings.pick(((128, 32), (128, 64), (1, 100_000)), ((4, 32), (1, 200))):
        pos, cell, pbc, ptr = crystals(count, atoms)
        systems = list(zip(pos.view(count, atoms, 3).numpy(), cell.numpy()))
        contenders = {
            "vesin": lambda systems=systems: [finder.compute(*each, True, "ijS") for each in systems],
            "tdgraph": functools.partial(neighbors.periodic_graph, pos, 5.0, cell, pbc, ptr),
        }
        edges = len(contenders["tdgraph"]()[1])
        assert edges == sum(len(each[0]) for each in contenders["vesin"]())
        ms = {name: 1000 * each for name, each in settings.compare(contenders, rounds=7).items()}
        table.add(
            {
                "systems": f"{count} of {atoms:,} atoms",
                "edges": f"{edges:,}",
                **ms,
                "gain": times(ms["vesin"] / ms["tdgraph"]),
            }
        )
        table.gains[f"periodic, {count} of {atoms:,}"] = ms["vesin"] / ms["tdgraph"]
    return table


def _by_tree(pos, batch, ptr, r, k):
    """One tree for all, with the graphs far apart; or, for large graphs, one for each."""
    from scipy.spatial import cKDTree

    points, parts = pos.double().numpy() + 1000 * batch.numpy()[:, None] * [1, 0, 0], []
    cuts = ptr.tolist() if len(pos) > 256 * len(ptr) else [0, len(pos)]
    for start, stop in itertools.pairwise(cuts):
        tree = cKDTree(points[start:stop], balanced_tree=False)
        if k is None:
            pairs = tree.query_pairs(r, output_type="ndarray").T + start
            parts += [pairs, pairs[::-1]]
        else:
            nearest = tree.query(points[start:stop], k + 1)[1][:, 1:]
            parts.append(np.stack([nearest.ravel(), np.arange(stop - start).repeat(k)]) + start)
    return torch.from_numpy(np.concatenate(parts, 1))


def _by_cdist(pos, batch, ptr, r, k):
    """On padded graphs, with the padding far away."""
    place = torch.arange(len(pos), device=pos.device) - ptr[batch]
    dense = pos.new_full((len(ptr) - 1, int(place.max()) + 1, 3), torch.nan).index_put_((batch, place), pos)
    distances = torch.cdist(dense, dense)
    distances.diagonal(0, 1, 2).fill_(torch.nan)
    if k is None:
        graph, target, source = (distances < r).nonzero().T
        return torch.stack([source, target]) + ptr[graph]
    nearest = distances.topk(k, largest=False, sorted=False)[1][batch, place] + ptr[batch, None]
    return torch.stack([nearest.flatten(), torch.arange(len(pos), device=pos.device).repeat_interleave(k)])


def _by_library(library, pos, batch, ptr, r, k):
    if k is None:
        return library.radius_graph(pos, r, batch, max_num_neighbors=256, batch_size=len(ptr) - 1)
    return library.knn_graph(pos, k, batch, batch_size=len(ptr) - 1)


def _assert_agree(name, got, expected, count):
    """The peers round distances to float32, so a few edges in a thousand may differ."""
    one, other = (each[1] * count + each[0] for each in (got, expected))
    assert torch.isin(other, one).float().mean() > 0.995 and abs(len(one) - len(other)) < 0.005 * len(other), name


def clouds(settings, device="cpu"):
    table, peers = Table(f"Radius and nearest-neighbour graphs on {device} (ms)"), {"cdist": _by_cdist}
    if device == "cpu":
        peers["SciPy"] = _by_tree
    if importlib.util.find_spec("torch_cluster"):
        peers["torch-cluster"] = functools.partial(_by_library, importlib.import_module("torch_cluster"))
    molecules, points = (
        sizes(settings.pick(128, 8), 25.5, 0.4).clamp(min=10),
        torch.full(settings.pick((32,), (2,)), settings.pick(1024, 300)),
    )
    for label, lengths, r, k in (
        (f"{len(molecules)} molecules", molecules, 5.0, 8),
        (f"{len(points)} clouds of {points[0]:,}", points, 5.0, 16),
    ):
        batch, ptr = torch.repeat_interleave(lengths), offsets(lengths)
        pos = torch.rand(len(batch), 3) * (lengths[batch, None] / DENSITY) ** (1 / 3)
        for search, limits in ((f"radius {r:g} Å", (r, None)), (f"{k} nearest", (None, k))):
            arguments = *(each.to(device) for each in (pos, batch, ptr)), *limits
            contenders = {name: functools.partial(peer, *arguments) for name, peer in peers.items()}
            contenders["tdgraph"] = functools.partial(_by_library, neighbors, *arguments)
            for name in peers:
                _assert_agree(name, contenders[name](), contenders["tdgraph"](), len(pos))
            ms = {name: 1000 * each for name, each in settings.compare(contenders, rounds=7).items()}
            gain = min(ms[name] for name in peers) / ms["tdgraph"]
            table.add({"input": label, "search": search, **ms, "gain": times(gain)})
            table.gains[f"{search}, {label}"] = gain
    return table


def _padded(tensor):
    """With a tenth more rows, as `capture` would add."""
    return torch.cat([tensor, tensor.new_zeros(len(tensor) // 10 + 1, *tensor.shape[1:])])


def _pairs_of_searches(settings, device):
    """Each is a label, a plain call, and the same search as a function of its capacity."""
    lengths = sizes(settings.pick(128, 8), 25.5, 0.4).clamp(min=10)
    points = torch.full(settings.pick((32,), (2,)), settings.pick(1024, 300))
    for label, counts in ((f"{len(lengths)} molecules", lengths), (f"{len(points)} clouds of {points[0]:,}", points)):
        batch, ptr = torch.repeat_interleave(counts).to(device), offsets(counts).to(device)
        pos = torch.rand(len(batch), 3, device=device) * (ptr.diff()[batch, None] / DENSITY) ** (1 / 3)
        for name, r, cap in (("radius 5 Å", 5.0, 256), ("16 nearest", None, 16)):
            yield (
                f"{name}, {label}",
                functools.partial(neighbors.search_segments, pos, pos, ptr, ptr, r, cap, False),
                functools.partial(padded_search, _padded(pos), None, ptr, ptr, r or math.inf, cap, True),
            )
        if counts is lengths:
            index = neighbors.radius_graph(pos, 4.0, batch, max_num_neighbors=256)
            real = torch.tensor([index.shape[1], len(pos)], device=device)
            yield (
                f"triplets, {label}",
                functools.partial(neighbors.triplets, index, len(pos)),
                functools.partial(padded_triplets, _padded(index.T).T.contiguous(), None, *real, len(pos) + 1),
            )
    yield (
        f"fps, {label}",
        functools.partial(neighbors.sample_segments, pos, ptr, 0.25, False),
        functools.partial(padded_farthest_points, _padded(pos), ptr, ptr.diff() // 4, ptr.diff() * 0),
    )
    for count, atoms in settings.pick(((128, 32), (8, 512)), ((4, 32),)):
        pos, cell, pbc, ptr = crystals(count, atoms, device)
        for name, cap in (("periodic 5 Å", None), ("periodic 5 Å, 12 nearest", 12)):
            yield (
                f"{name}, {count} of {atoms} atoms",
                functools.partial(neighbors.periodic_graph, pos, 5.0, cell, pbc, ptr, None, cap),
                functools.partial(
                    padded_periodic_edges, _padded(pos), 5.0, cell, pbc.expand(count, 3), ptr, cap or NO_CAP
                ),
            )


def with_a_capacity(settings, device="cpu"):
    table = Table(f"Search as `capture` replays it, with a tenth of padding, on {device} (ms)")
    for label, plain, padded in _pairs_of_searches(settings, device):
        found = plain()
        count = (found if isinstance(found, torch.Tensor) else found[0 if len(found) == 2 else -1]).shape[-1]
        contenders = {"plain": plain, "with a capacity": functools.partial(padded, count * 11 // 10)}
        assert [int(number) for number in contenders["with a capacity"]()[-2:]] == [count, 0], label
        ms = {name: 1000 * seconds for name, seconds in settings.compare(contenders, rounds=7).items()}
        table.add({"search": label, "found": f"{count:,}", **ms, "cost": f"{ms['with a capacity'] / ms['plain']:.2f}"})
    return table


def on_a_gpu(datasets, settings, device):
    table = clouds(settings, device)
    pos, cell, pbc, ptr = crystals(settings.pick(128, 2), 64, device)
    search = functools.partial(neighbors.periodic_graph, pos.float(), 5.0, cell.float(), pbc, ptr)
    spent = settings.compare({"fixed": functools.partial(search, len(search()[1]) * 11 // 10), "exact": search})
    table.note = (
        f"The periodic neighbours of {len(cell)} systems of 64 atoms at 5 Å take {1000 * spent['fixed']:.3g} ms with "
        f"max_edges, and {1000 * spent['exact']:.3g} ms without."
    )
    return table


def run(datasets, settings):
    yield periodic(settings)
    yield clouds(settings)
    yield with_a_capacity(settings)
