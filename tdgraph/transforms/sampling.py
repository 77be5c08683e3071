"""Transforms that sample a fixed number of points."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric import transforms as pyg

from tdgraph.ops.segments import Segments, offsets_of, ranges, upload
from tdgraph.ops.surface import choose_faces, points_in_faces, sides
from tdgraph.packed.keys import NODE, NOTES
from tdgraph.packed.model import Packed
from tdgraph.packed.unchecked import normalize_sets, rebuild, take_rows
from tdgraph.transforms.base import Replacement
from tdgraph.transforms.errors import BadGraph
from tdgraph.transforms.fields import FACE, POS, faces, first_graph, floating, positions, with_field
from tdgraph.transforms.rows import append_rows, indices_into, keep, members, move_rows, shuffle_within


class SamplePoints(Replacement, pyg.SamplePoints):
    """Replaces each mesh's nodes by `num` points of its surface. Other node fields are the nearest corner's."""

    def _apply(self, packed: Packed) -> Packed:
        pos, corners, role = floating(positions(packed, widths=(3,))), faces(packed, (3,)), packed.schema.roles[FACE]
        draws = torch.rand(len(packed), self.num, dtype=torch.float64, device="cpu" if pos.is_mps else pos.device)
        chosen, areas = choose_faces(pos, corners, packed.segments[role.set], draws)
        known = areas.cpu().numpy()
        if (graph := first_graph(~((known > 0) & np.isfinite(known)))) is not None:
            raise BadGraph(f"'face' of {{graph}} has the area {known[graph]:g}, so it has no points to draw", graph)
        corners = take_rows(corners, 1, chosen.flatten())
        one, other = torch.rand(2, chosen.numel(), dtype=torch.float32, device=packed.device)
        shares = torch.stack([one.minimum(other), (one - other).abs()])  # two of the three pieces of a cut at both
        result = self._with_points(packed, points_in_faces(pos, corners, shares), corners, shares)
        if self.include_normals:
            result = with_field(result, (None, "normal"), F.normalize(torch.linalg.cross(*sides(pos, corners))), NODE)
        if self.remove_faces:
            return result
        # As in PyG they still number the old nodes, so they are no longer known to lie within their graph.
        offsets, roles = {role.set: packed.offsets(role.set)}, {FACE: role._replace(bounds="")}
        return rebuild(result, {FACE: packed.columns[FACE]}, offsets, roles)

    def _with_points(self, packed: Packed, points: Tensor, corners: Tensor, shares: Tensor) -> Packed:
        rest, given, counts = (
            packed.updated(without=[FACE, (*FACE, NOTES)]),
            {POS: points},
            np.full(len(packed), self.num),
        )
        others = {key: role for key, role in members(rest, NODE).items() if key != POS and not role.points_to}
        if not indices_into(rest, NODE) and len(members(rest, NODE)) == 1:
            return normalize_sets(rebuild(rest, given, {NODE: offsets_of(counts)}), packed)
        nearest = corners.gather(0, torch.cat([1 - shares.sum(0, keepdim=True), shares]).T.argmax(1)[None])[0]
        given |= {key: take_rows(rest.columns[key], role.dim, nearest) for key, role in others.items()}
        nothing = points.new_zeros(packed.segments[NODE].total, dtype=torch.bool)
        return append_rows(keep(rest, {NODE: nothing}), NODE, counts, given)


class FixedPoints(Replacement, pyg.FixedPoints):
    """Draws `num` nodes of each graph. The edges among them stay, at the first copy of a node that is drawn twice."""

    def _apply(self, packed: Packed) -> Packed:
        nodes, sizes = packed.segments[NODE], packed.lengths(NODE)
        repeats = self.replace or self.allow_duplicates
        if repeats and (graph := first_graph(sizes == 0)) is not None:
            raise BadGraph("{graph} has no nodes to draw", graph)
        counts = np.full_like(sizes, self.num) if repeats else sizes.clip(max=self.num)
        if self.replace:
            draws = torch.randint(1 << 62, (len(packed), self.num), device=packed.device)
            chosen = (draws % nodes.lengths[:, None] + nodes.ptr[:-1, None]).flatten()
        else:
            chosen = self._without_replacement(packed, counts)
        if indices_into(packed, NODE):
            mask = torch.zeros(nodes.total, dtype=torch.bool, device=packed.device).index_fill_(0, chosen, True)
            packed, chosen = keep(packed, {NODE: mask}), (mask.cumsum(0) - 1)[chosen]
        offsets = offsets_of(counts)

        def places() -> Tensor:
            first = chosen.new_zeros(packed.segments[NODE].total)
            return first.scatter_reduce_(
                0, chosen, Segments(offsets, packed.device).position, "amin", include_self=False
            )

        return normalize_sets(move_rows(packed, NODE, offsets, chosen, places), packed)

    def _without_replacement(self, packed: Packed, counts: np.ndarray) -> Tensor:
        """The first `counts` nodes of as many shuffles of each graph as it takes."""
        sizes, device = packed.lengths(NODE), packed.device
        rounds = -(-counts // sizes.clip(min=1))
        nodes = upload(ranges(packed.offsets(NODE)[:-1].repeat(rounds), sizes.repeat(rounds)), device)
        order = shuffle_within(Segments(offsets_of(sizes.repeat(rounds)), device))
        return nodes[order[upload(ranges(offsets_of(sizes * rounds)[:-1], counts), device)]]
