"""A periodic potential learns energies, forces and stress, and then relaxes a batch of crystals. It needs ASE.

    python examples/potential.py
    python examples/potential.py --mode padded
    python examples/potential.py frames.xyz --energy dft_energy     # your extended XYZ, or whatever ASE reads

The crystals are alloys of copper, silver and gold, strained and rattled, with labels from ASE's EMT. The model finds
its neighbours and takes its derivatives within `forward`, so `capture` replays all of that, on a GPU as CUDA graphs.
`--mode padded` runs the same recordings on any device.

With a file, it learns whichever labels each frame has, and holds out a random fifth of the frames. All frames, with
their predictions in the file's own units, go to a new extended XYZ in the current folder.
"""

import itertools
import math
import re
import sys
from pathlib import Path

import ase.io
import numpy as np
import torch
import torch.nn.functional as F
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from common import DEVICE, command_line
from torch_geometric.data import Data

import tdgraph
from tdgraph import DataLoader
from tdgraph.io import read_structures
from tdgraph.neighbors import edge_vectors, periodic_graph

SIDES = {29: 3.59, 47: 4.06, 79: 4.06}  # of each metal's cubic cell in EMT, in ångström
ELEMENTS = 119
LABELS = {"energy": "energy", "forces": "force", "stress": "stress"}  # each field, and what its score is called


def crystals(count):
    """Graphs with z, pos, cell [1, 3, 3], pbc [1, 3], energy [1], forces and stress [1, 3, 3], in eV and ångström."""
    rng, graphs = np.random.default_rng(0), []
    for _ in range(count):
        atoms = bulk("Cu", "fcc", a=1.0, cubic=True).repeat((rng.integers(1, 3), 1, 1))
        atoms.numbers = rng.choice(list(SIDES), len(atoms))
        side = np.mean([SIDES[number] for number in atoms.numbers])
        atoms.set_cell(side * atoms.cell @ (np.eye(3) + rng.normal(0, 0.03, (3, 3))), scale_atoms=True)
        atoms.rattle(rng.uniform(0.02, 0.15), rng=rng)
        atoms.calc = EMT()
        fields = {"pos": atoms.positions, "cell": atoms.cell[:][None], "forces": atoms.get_forces()}
        fields |= {"energy": [atoms.get_potential_energy()], "stress": atoms.get_stress(voigt=False)[None]}
        floats = {name: torch.tensor(values, dtype=torch.float32) for name, values in fields.items()}
        graphs.append(Data(z=torch.tensor(atoms.numbers), pbc=torch.tensor(atoms.pbc)[None], **floats))
    return graphs


def mlp(inputs, hidden, outputs):
    return torch.nn.Sequential(torch.nn.Linear(inputs, hidden), torch.nn.SiLU(), torch.nn.Linear(hidden, outputs))


def volumes(cell):
    """[B, 3, 3] -> [B, 1, 1]"""
    return (cell[:, 0] * torch.linalg.cross(cell[:, 1], cell[:, 2])).sum(1).abs().view(-1, 1, 1)


class Potential(torch.nn.Module):
    """Continuous-filter convolutions, as in SchNet."""

    def __init__(self, cutoff, hidden, layers, gaussians=16):
        super().__init__()
        self.cutoff, self.embedding = cutoff, torch.nn.Embedding(ELEMENTS, hidden)
        self.register_buffer("centres", torch.linspace(0, cutoff, gaussians))
        self.filters = torch.nn.ModuleList(mlp(gaussians, hidden, hidden) for _ in range(layers))
        self.updates = torch.nn.ModuleList(mlp(hidden, hidden, hidden) for _ in range(layers))
        self.head = mlp(hidden, hidden, 1)

    def forward(self, batch):
        """Energies [B], forces [N, 3] and stress [B, 3, 3]."""
        edge_index, shifts = periodic_graph(batch.pos, self.cutoff, batch.cell, batch.pbc, batch.ptr)
        # Stress is the derivative for a strain of the cell and of the atoms in it.
        pos, strain = batch.pos.detach().requires_grad_(), torch.zeros_like(batch.cell).requires_grad_()
        strained = pos + (pos[:, :, None] * strain[batch.batch]).sum(1), batch.cell + batch.cell @ strain
        lengths = edge_vectors(strained[0], edge_index, shifts, strained[1], batch.batch).norm(dim=1, keepdim=True)
        basis = torch.exp(-4 * (lengths - self.centres).square())
        fading = 0.5 + 0.5 * torch.cos(lengths * (math.pi / self.cutoff))

        h = self.embedding(batch.z)
        for weigh, update in zip(self.filters, self.updates):
            messages = h[edge_index[0]] * (weigh(basis) * fading)
            h = h + update(torch.zeros_like(h).index_add(0, edge_index[1], messages))
        energy = h.new_zeros(batch.num_graphs).index_add(0, batch.batch, self.head(h)[:, 0])
        gradient, virial = torch.autograd.grad(energy.sum(), (pos, strain), create_graph=self.training)
        return energy, -gradient, virial / volumes(batch.cell).clamp(min=1e-6)  # a molecule has no cell


def relax(model, batch, steps):
    """Moves the atoms and the cells of `batch` downhill, by gradient descent with momentum."""
    velocity, rate, volume = 0, 0, volumes(batch.cell) / batch.ptr.diff().view(-1, 1, 1)
    for _ in range(steps):
        _, force, stress = model(batch)
        velocity, rate = 0.7 * velocity + 0.03 * force, 0.7 * rate - 0.01 * volume * stress
        batch.pos = batch.pos + velocity + (batch.pos[:, :, None] * rate[batch.batch]).sum(1)
        batch.cell = batch.cell + batch.cell @ rate


def by_emt(batch):
    """The mean energy of an atom, and the mean length of a force."""
    energy, forces = 0, []
    for graph in batch.clone().cpu().to_data_list():
        atoms = Atoms(graph.z.numpy(), graph.pos.numpy(), cell=graph.cell[0].numpy(), pbc=graph.pbc[0].numpy())
        atoms.calc = EMT()
        energy += atoms.get_potential_energy()
        forces.append(np.linalg.norm(atoms.get_forces(), axis=1))
    return energy / batch.num_nodes, np.concatenate(forces).mean()


def mean_square(error):
    """Over the entries that have a label."""
    return torch.where(error.isnan(), 0, error).square().sum() / (~error.isnan()).sum().clamp(min=1)


def fit(train, args):
    loader = DataLoader(train, args.batch_size, shuffle=True, device=DEVICE)
    model = tdgraph.capture(Potential(args.cutoff, args.hidden, args.layers).to(DEVICE), args.mode)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, args.epochs * len(loader), pct_start=0.1)
    for epoch in range(1, args.epochs + 1):
        total = 0
        for batch in loader:
            energy, forces, stress = model(batch)
            loss = mean_square((energy - batch.energy) / batch.ptr.diff())
            loss = loss + mean_square(forces - batch.forces) + 100 * mean_square(stress - batch.stress)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            total += loss.detach()
        print(f"epoch {epoch}/{args.epochs}: loss {total / len(loader):.4f}")
    return model.eval().requires_grad_(False)


def read_file(args):
    """Its frames, with NaN for each label that it lacks, and the names of those that it has."""
    keys = {name: getattr(args, name) for name in (*LABELS, "virial")}
    keys = {name: key != "none" and key for name, key in keys.items()}
    try:
        dataset = read_structures(args.file, **keys, keep="file", on_error="skip" if args.skip_bad_frames else "raise")
    except (OSError, ValueError) as error:
        message = re.sub(r"\b(energy|forces|stress|virial)='", r"--\1 '", str(error))
        sys.exit(message.replace("on_error='skip'", "--skip-bad-frames").replace("or False for", "or none for"))
    frames = tdgraph.GraphBatch.from_pyg(dataset)
    if len(flat := frames.row[(frames.pbc & (frames.cell == 0).all(2)).any(1)]):
        sys.exit(f"{args.file}, row {flat[0]}: the frame is periodic, and has no cell")
    if "stress" in frames:  # some programs write zeros for a molecule, which has no volume to divide by
        frames.stress = frames.stress.masked_fill(volumes(frames.cell) == 0, torch.nan)
    known = [name for name in LABELS if name in frames and not frames[name].isnan().all()]
    if not known or len(frames) < 2:
        sys.exit(f"{args.file} must have at least two frames, and an energy, forces or a stress")
    blanks = {"energy": frames.row.double(), "forces": frames.pos, "stress": frames.cell}
    for name in (name for name in LABELS if name not in known):
        frames.set_field(name, blanks[name] * torch.nan, "node" if name == "forces" else "graph")
    return frames, known


def write_predictions(path, frames, known, held_out):
    with open(path, "x", encoding="utf-8") as file:
        for graph in frames.to_data_list():
            atoms = Atoms(graph.z.numpy(), graph.pos.numpy(), cell=graph.cell[0].numpy(), pbc=graph.pbc[0].numpy())
            atoms.info |= {"row": int(graph.row), "split": "held_out" if int(graph.row) in held_out else "train"}
            atoms.info["file"] = graph.file
            for name in (prefix + name for name in known for prefix in ("", "predicted_")):
                if name.endswith("forces") and not graph[name].isnan().all():
                    atoms.arrays[name] = graph[name].double().numpy()
                elif not graph[name].isnan().all():
                    values = graph[name][0].double().numpy()  # ASE writes a matrix as 9 numbers only under its own keys
                    atoms.info[name] = values.ravel() if name == "predicted_stress" else values[()]
            ase.io.write(file, atoms, "extxyz")


def train_on_file(args):
    stem = Path(re.sub(r"\.(gz|bz2|xz)$", "", args.file.resolve().name)).stem
    names = (f"{stem}-predictions{f'-{at}' * (at > 1)}.xyz" for at in itertools.count(1))
    out = args.out or next(path for path in map(Path, names) if not path.exists())
    if out.exists() or not out.parent.is_dir():
        sys.exit(f"--out must name a new file in a folder that exists, and is {out}")
    frames, known = read_file(args)
    order, cut = torch.randperm(len(frames)), max(len(frames) // 5, 1)
    train, test = order[cut:], order[:cut]
    print(f"{len(train)} frames to train on and {len(test)} held out, with {', '.join(known)}")

    # The model learns what is left after each element's own energy, in units of a typical force.
    counts = (
        torch.zeros(len(frames), ELEMENTS).double().index_put_((frames.batch, frames.z), torch.ones(()).double(), True)
    )
    fitted = train[~frames.energy[train].isnan()]
    offsets = counts @ (torch.linalg.pinv(counts[fitted]) @ frames.energy[fitted])
    scale = mean_square(frames[train].forces).sqrt().item() or 1
    scaled = frames.clone()
    scaled.energy = ((frames.energy - offsets) / scale).float()
    scaled.forces, scaled.stress = frames.forces / scale, frames.stress / scale
    model = fit(scaled[train], args)

    outputs = [model(batch) for batch in DataLoader(scaled, args.batch_size, device=DEVICE)]
    energy, forces, stress = (scale * torch.cat(parts).detach().cpu() for parts in zip(*outputs))
    frames.set_field("predicted_energy", energy + offsets, "graph")
    frames.set_field("predicted_forces", forces, "node")
    frames.set_field("predicted_stress", stress.masked_fill(volumes(frames.cell) == 0, torch.nan), "graph")
    held_out = frames[test]
    for name, guess, words in zip(LABELS, (offsets[test], 0, 0), ("the elements' energies alone", "zero", "zero")):
        if not held_out[name].isnan().all():
            error, baseline = (
                (held_out[name] - values).abs().nanmean() for values in (held_out[f"predicted_{name}"], guess)
            )
            print(f"held-out {LABELS[name]} MAE: {error:.4g} (predicting {words}: {baseline:.4g})")
    write_predictions(out, frames, known, set(held_out.row.tolist()))
    print(f"{tdgraph.nn.explain(model)}\nThe predictions are in {out}")


def train_on_crystals(args):
    graphs = crystals(args.graphs)
    train, test = graphs[len(graphs) // 5 :], graphs[: len(graphs) // 5]
    model = fit(train, args)
    batch = next(iter(DataLoader(test, len(test), device=DEVICE)))
    for name, predicted in zip(LABELS, model(batch)):
        error, spread = F.l1_loss(predicted, batch[name]), (batch[name] - batch[name].mean(0)).abs().mean()
        print(f"held-out {LABELS[name]} MAE: {error:.4f} (predicting the mean: {spread:.4f})")
    before = by_emt(batch)
    relax(model, batch, args.steps)
    after = by_emt(batch)
    print(f"relaxed, EMT's energy of an atom changes by {after[0] - before[0]:.4f} eV")
    print(f"relaxed, EMT's mean force: {after[1]:.4f} (before: {before[1]:.4f})")
    print(tdgraph.nn.explain(model))


def main():
    defaults = dict(graphs=400, epochs=30, batch_size=16, cutoff=4.5, hidden=32, layers=2, lr=0.01, steps=60)
    parser = command_line(__doc__, mode="auto", **defaults)
    parser.add_argument("file", nargs="?", type=Path, help="an extended XYZ, or whatever ASE reads")
    for name in (*LABELS, "virial"):
        parser.add_argument(f"--{name}", metavar="KEY", help="the file's key, if it is not the usual one; or none")
    parser.add_argument("--skip-bad-frames", action="store_true", help="leave out frames that cannot be read")
    parser.add_argument("--out", type=Path, help="a new file for the predictions")
    args = parser.parse_args()
    torch.manual_seed(0)
    (train_on_file if args.file else train_on_crystals)(args)


if __name__ == "__main__":
    main()
