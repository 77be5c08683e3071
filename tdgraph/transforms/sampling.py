"""Transforms that sample a fixed number of points."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric import transforms as pyg

from tdgraph.ops.segments import Segments, offsets_of, upload
from tdgraph.packed.keys import NODE, NOTES
from tdgraph.packed.model import Packed
from tdgraph.packed.unchecked import rebuild, take_rows, tidy
from tdgraph.transforms.base import Replacement
from tdgraph.transforms.errors import BadGraph
from tdgraph.transforms.fields import FACE, POS, broadcast, faces, first_graph, pool, positions, with_field
from tdgraph.transforms.rows import append_rows, followers, keep, members, move_rows, ranges, shuffle_within


class SamplePoints(Replacement, pyg.SamplePoints):
    """Replaces each mesh's nodes by `num` points of its surface. Other node fields are the nearest corner's."""

    def _apply(self, packed: Packed) -> Packed:
        pos, corners, role = positions(packed, widths=(3,)), faces(packed, (3,)), packed.schema.roles[FACE]
        corners = take_rows(corners, 1, self._choose_faces(packed, pos.detach(), corners))
        origin, one, other = (pos.index_select(0, each) for each in corners)
        one, other = one - origin, other - origin
        shares = torch.rand(2, len(origin), device=packed.device)
        shares = torch.where(shares.sum(0) > 1, 1 - shares, shares).to(
            pos.dtype if pos.is_floating_point() else shares.dtype
        )
        rest = packed.updated(without=[FACE, (*FACE, NOTES)])
        given = {POS: origin + shares[0, :, None] * one + shares[1, :, None] * other}
        if others := {key: each for key, each in members(rest, NODE).items() if key != POS and not each.points_to}:
            nearest = corners.gather(0, torch.cat([1 - shares.sum(0, keepdim=True), shares]).T.argmax(1)[None])[0]
            given |= {key: take_rows(rest.columns[key], each.dim, nearest) for key, each in others.items()}
        rest = keep(rest, {NODE: pos.new_zeros(len(pos), dtype=torch.bool)})
        rest = append_rows(rest, NODE, np.full(len(packed), self.num), given)
        if self.include_normals:
            rest = with_field(rest, (None, "normal"), F.normalize(torch.linalg.cross(one, other)), NODE)
        if self.remove_faces:
            return rest
        # As in PyG they still number the old nodes, so they are no longer known to lie within their graph.
        return rebuild(
            rest, {FACE: packed.columns[FACE]}, {role.set: packed.offsets(role.set)}, {FACE: role._replace(bounds="")}
        )

    def _choose_faces(self, packed: Packed, pos: Tensor, corners: Tensor) -> Tensor:
        """[B * num], each in proportion to its area."""
        set_key, (origin, one, other) = (
            packed.schema.roles[FACE].set,
            (pos.index_select(0, each).double() for each in corners),
        )
        areas = torch.linalg.vector_norm(torch.linalg.cross(one - origin, other - origin), dim=1)
        totals, ptr = pool(packed, areas, set_key, "sum"), packed.segments[set_key].ptr
        if (graph := first_graph(~((totals > 0) & totals.isfinite()).cpu().numpy())) is not None:
            raise BadGraph(
                f"'face' of {{graph}} has the area {totals[graph] / 2:g}, so it has no points to draw", graph
            )
        bounds = F.pad((areas / broadcast(packed, totals, set_key)).cumsum(0), (1, 0))
        draws = torch.rand(len(packed), self.num, dtype=torch.float64, device=packed.device)
        chosen = torch.searchsorted(bounds, bounds[ptr[:-1], None].lerp(bounds[ptr[1:], None], draws), right=True) - 1
        return chosen.clamp(ptr[:-1, None], ptr[1:, None] - 1).flatten()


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
        if followers(packed, NODE):
            mask = torch.zeros(nodes.total, dtype=torch.bool, device=packed.device).index_fill_(0, chosen, True)
            packed, chosen = keep(packed, {NODE: mask}), (mask.cumsum(0) - 1)[chosen]
        offsets = offsets_of(counts)

        def places() -> Tensor:
            first = chosen.new_zeros(packed.segments[NODE].total)
            return first.scatter_reduce_(
                0, chosen, Segments(offsets, packed.device).position, "amin", include_self=False
            )

        return tidy(move_rows(packed, NODE, offsets, chosen, places), packed)

    def _without_replacement(self, packed: Packed, counts: np.ndarray) -> Tensor:
        """The first `counts` nodes of as many shuffles of each graph as it takes."""
        sizes, device = packed.lengths(NODE), packed.device
        rounds = -(-counts // sizes.clip(min=1))
        nodes = upload(ranges(packed.offsets(NODE)[:-1].repeat(rounds), sizes.repeat(rounds)), device)
        order = shuffle_within(Segments(offsets_of(sizes.repeat(rounds)), device))
        return nodes[order[upload(ranges(offsets_of(sizes * rounds)[:-1], counts), device)]]
