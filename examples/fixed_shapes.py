"""Train with `TrainStep`: the model is recorded once, and compiled for a few fixed sizes.

    python examples/fixed_shapes.py
    python examples/fixed_shapes.py --compile 0    # on a CPU with no C++ compiler

On a GPU, each step is replayed as a CUDA graph. The model is unchanged, batch norm included.
"""

import torch
import torch.nn.functional as F
from common import COLOURS, DEVICE, GIN, coloured_graphs, command_line, hold_out

from tdgraph import DataLoader, TrainStep
from tdgraph.nn import fuse


def main():
    args = command_line(__doc__, graphs=2000, epochs=10, compile=1).parse_args()
    torch.manual_seed(0)
    train, test = hold_out(coloured_graphs(args.graphs))
    loader = DataLoader(train, 32, shuffle=True, drop_last=True, device=DEVICE)

    model = fuse(GIN(COLOURS, 1, layers=2)).to(DEVICE)
    step = TrainStep(
        model,
        lambda out, batch: F.mse_loss(out, batch.y),
        torch.optim.Adam(model.parameters(), lr=0.003),
        "captured" if DEVICE.type == "cuda" else "padded",
        compile=bool(args.compile),
    )
    for epoch in range(1, args.epochs + 1):
        loss = sum(step(batch) for batch in loader) / len(loader)
        print(f"epoch {epoch}/{args.epochs}: loss {loss:.4f}", flush=True)

    out = torch.cat([step.predict(batch) for batch in DataLoader(test, 32, device=DEVICE)]).cpu()
    error, baseline = ((each - test.y).square().mean().sqrt() for each in (out, train.y.mean()))
    print(f"held-out RMSE: {error:.3f} (predicting the mean: {baseline:.3f})")
    print(step.explain())


if __name__ == "__main__":
    main()
