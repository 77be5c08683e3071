"""PyG's own SchNet learns energies and forces, with no compiled extension, on a GPU if there is one.

    python examples/schnet.py
    python examples/schnet.py --data molecules.pt

The file is one of `InMemoryDataset.save`, with z, pos, energy and force. Without it, the molecules are generated:
clusters of atoms in a Morse potential. The loader turns the molecules and finds their edges, once for each batch.
Forces are the gradient of the energy, so a loss on them takes a second derivative.
"""

import torch
import torch.nn.functional as F
from common import DEVICE, command_line
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.nn import SchNet

import tdgraph.transforms as T
from tdgraph import DataLoader
from tdgraph.neighbors import edge_vectors
from tdgraph.nn import global_add_pool

SITES = 1.2 * torch.cartesian_prod(torch.arange(3.0), torch.arange(2.0), torch.arange(2.0))
ELEMENTS = 100  # as in SchNet's embedding


def molecule():
    atoms = int(torch.randint(3, len(SITES), ()))
    pos = (SITES[torch.randperm(len(SITES))[:atoms]] + 0.1 * torch.randn(atoms, 3)).requires_grad_()
    decay = torch.exp(2 * (1.2 - torch.pdist(pos)))
    energy = (decay.square() - 2 * decay).sum()
    (gradient,) = torch.autograd.grad(energy, pos)
    return Data(z=torch.full((atoms,), 6), pos=pos.detach(), force=-gradient, energy=energy.detach().view(1))


def composition(batch):
    """[B, ELEMENTS]: the atoms of each element."""
    return global_add_pool(F.one_hot(batch.z.long(), ELEMENTS).double(), batch.batch, batch.num_graphs)


def fit_elements(dataset):
    """[ELEMENTS]: the energy of an atom of each element, by least squares."""
    parts = [(composition(batch), batch.energy.double().view(-1, 1)) for batch in DataLoader(dataset, 256)]
    counts, energies = map(torch.cat, zip(*parts))
    return torch.linalg.lstsq(counts, energies, driver="gelsd").solution[:, 0]


class GivenEdges(torch.nn.Module):
    """An `interaction_graph` that searches for nothing. SchNet passes it no edges, so they are set before the call."""

    edge_index = None

    def forward(self, pos, batch):
        return self.edge_index, edge_vectors(pos, self.edge_index).norm(dim=1)


def predict(model, batch):
    """Energies [B] and forces [N, 3]."""
    model.interaction_graph.edge_index = batch.edge_index
    pos = batch.pos.float().requires_grad_()
    energy = model(batch.z.long(), pos, batch.batch)[:, 0]
    (gradient,) = torch.autograd.grad(energy.sum(), pos, create_graph=model.training)
    return energy, -gradient


def main():
    defaults = dict(data="", graphs=1000, epochs=20, batch_size=16, cutoff=4.0, hidden=64, layers=3, lr=0.005)
    args = command_line(__doc__, **defaults).parse_args()
    torch.manual_seed(0)
    dataset = InMemoryDataset(transform=T.Compose([T.RandomOrientation(vectors=["force"]), T.RadiusGraph(args.cutoff)]))
    if args.data:
        dataset.load(args.data)
    else:
        dataset.data, dataset.slices = dataset.collate([molecule() for _ in range(args.graphs)])
    dataset = dataset.shuffle()
    train, test = dataset[:0.8], dataset[0.8:]
    per_element = fit_elements(train).to(DEVICE)

    def labels(batch):
        """Total energies are too large for float32 to hold their differences, so the atoms' share is taken first."""
        return (batch.energy.view(-1) - composition(batch) @ per_element).float(), batch.force.float()

    loader = DataLoader(train, args.batch_size, shuffle=True, device=DEVICE)
    model = SchNet(args.hidden, args.hidden, args.layers, 32, args.cutoff, interaction_graph=GivenEdges()).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, args.epochs * len(loader), pct_start=0.1)
    for epoch in range(1, args.epochs + 1):
        total = 0
        for batch in loader:
            (energy, force), (true_energy, true_force) = predict(model, batch), labels(batch)
            loss = 0.1 * F.mse_loss(energy, true_energy) + F.mse_loss(force, true_force)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            total += loss.detach()
        print(f"epoch {epoch}/{args.epochs}: loss {total / len(loader):.4f}")

    model.eval()
    results = [(*predict(model, batch), *labels(batch)) for batch in DataLoader(test, args.batch_size, device=DEVICE)]
    energy, force, true_energy, true_force = (torch.cat(each).detach() for each in zip(*results))
    error, baseline = F.l1_loss(energy, true_energy), true_energy.abs().mean()
    print(f"held-out energy MAE: {error:.4f} (from the composition alone: {baseline:.4f})")
    print(f"held-out force MAE: {F.l1_loss(force, true_force):.4f} (predicting none: {true_force.abs().mean():.4f})")


if __name__ == "__main__":
    main()
