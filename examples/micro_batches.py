"""Take the gradient of a large batch in pieces, to save memory, on a GPU if there is one.

    python examples/micro_batches.py

`split` cuts a `GraphBatch` into views, as it does a tensor. The accumulated gradient equals the whole batch's.
"""

import torch
import torch.nn.functional as F
from common import COLOURS, DEVICE, GIN, coloured_graphs, command_line


def gradient(model, pieces):
    """The gradient of the mean loss over all the graphs of `pieces`, as one vector."""
    model.zero_grad()
    count = sum(piece.num_graphs for piece in pieces)
    for piece in pieces:  # the last may be smaller, so a mean of means would be wrong
        (F.mse_loss(model(piece), piece.y, reduction="sum") / count).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def main():
    args = command_line(__doc__, graphs=1000, micro_batch_size=64).parse_args()
    torch.manual_seed(0)
    batch = coloured_graphs(args.graphs).to(DEVICE, torch.float64)
    # With batch norm, the output for a graph would depend on the others in its piece.
    model = GIN(COLOURS, 1, batch_norm=False).to(DEVICE, torch.float64)

    pieces = batch.split(args.micro_batch_size)
    whole, accumulated = gradient(model, [batch]), gradient(model, pieces)
    print(f"micro-batches: {len(pieces)} of at most {max(p.num_nodes for p in pieces)} nodes, from {batch.num_nodes}")
    print(f"largest difference of the gradients: {(whole - accumulated).abs().max():.1e}")
    print(f"largest gradient: {whole.abs().max():.1e}")


if __name__ == "__main__":
    main()
