"""Learn the energies and forces of 3-D molecules, on a GPU if there is one.

    python examples/forces.py

The generated molecules are clusters of atoms in a Morse potential, and have no edges: each batch gets its radius
graph as it is loaded. Forces are the gradient of the energy, so a loss on them takes a second derivative.
"""

import torch
import torch.nn.functional as F
from common import DEVICE, command_line, hold_out
from torch_geometric.data import Data
from torch_geometric.nn import MLP

from tdgraph import DataLoader, GraphBatch

CUTOFF = 3.0
SITES = 1.2 * torch.cartesian_prod(torch.arange(3.0), torch.arange(2.0), torch.arange(2.0))


def molecule():
    atoms = int(torch.randint(3, len(SITES), ()))
    pos = (SITES[torch.randperm(len(SITES))[:atoms]] + 0.1 * torch.randn(atoms, 3)).requires_grad_()
    decay = torch.exp(2 * (1.2 - torch.pdist(pos)))
    energy = (decay.square() - 2 * decay).sum()
    (gradient,) = torch.autograd.grad(energy, pos)
    return Data(pos=pos.detach(), force=-gradient, energy=energy.detach().view(1))


def add_radius_graph(batch):
    """Join the atoms of each molecule that lie within the cutoff."""
    pos, real = batch.segments("node").to_dense(batch.pos)  # [B, atoms, 3] and [B, atoms]
    near = (torch.cdist(pos, pos) < CUTOFF) & real[:, :, None] & real[:, None, :]
    near.diagonal(dim1=1, dim2=2).fill_(False)
    graph, source, target = near.nonzero().t()
    batch.edge_index = torch.stack([source, target]) + batch.ptr[graph]
    return batch


class PairPotential(torch.nn.Module):
    def __init__(self, basis=16):
        super().__init__()
        self.register_buffer("centres", torch.linspace(0.5, CUTOFF, basis))
        self.mlp = MLP([basis, 32, 1], act="silu", norm=None)

    def forward(self, batch):
        """Energies [B] and forces [N, 3]."""
        batch.pos.requires_grad_()
        source, target = batch.edge_index
        distance = (batch.pos[source] - batch.pos[target]).norm(dim=1, keepdim=True)
        fade = torch.cos(distance * torch.pi / CUTOFF) + 1  # so that the energy is smooth at the cutoff
        pairs = self.mlp(torch.exp(-8 * (distance - self.centres).square())) * fade
        energy = batch.pool(pairs[:, 0], "sum", level="edge")
        (gradient,) = torch.autograd.grad(energy.sum(), batch.pos, create_graph=self.training)
        return energy, -gradient


def main():
    args = command_line(__doc__, graphs=1000, epochs=20).parse_args()
    torch.manual_seed(0)
    train, test = hold_out(GraphBatch.from_pyg([molecule() for _ in range(args.graphs)]))

    loader = DataLoader(train, 16, shuffle=True, output="graph_batch", device=DEVICE, batch_transform=add_radius_graph)
    model = PairPotential().to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(1, args.epochs + 1):
        total = 0
        for batch in loader:
            energy, force = model(batch)
            loss = 0.1 * F.mse_loss(energy, batch.energy) + F.mse_loss(force, batch.force)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        print(f"epoch {epoch}/{args.epochs}: loss {total / len(loader):.4f}")

    test = add_radius_graph(test.to(DEVICE))
    energy, force = model.eval()(test)
    baseline = (test.energy - train.energy.mean()).abs().mean()
    print(f"held-out energy MAE: {F.l1_loss(energy, test.energy):.3f} (predicting the mean: {baseline:.3f})")
    print(f"held-out force MAE: {F.l1_loss(force, test.force):.3f} (predicting none: {test.force.abs().mean():.3f})")


if __name__ == "__main__":
    main()
