"""Train on batches of one shape, so that the model compiles once. On a GPU it runs as a CUDA graph.

    python examples/fixed_shapes.py
    python examples/fixed_shapes.py --backend aot_eager    # on a CPU with no C++ compiler

`BudgetSampler` fills each batch nearly to the limits, and `pad_to` fills the rest with padding graphs.
"""

import torch
from common import COLOURS, DEVICE, GIN, coloured_graphs, command_line, hold_out
from torch._dynamo.utils import counters

from tdgraph import BudgetSampler, DataLoader

NODES, EDGES, GRAPHS = 512, 1024, 33


def main():
    args = command_line(__doc__, graphs=2000, epochs=10, backend="inductor").parse_args()
    torch.manual_seed(0)
    train, test = hold_out(coloured_graphs(args.graphs))

    # Padding needs a graph of its own, and its edges need a node.
    sampler = BudgetSampler(train, max_nodes=NODES - 1, max_edges=EDGES, max_graphs=GRAPHS - 1, shuffle=True)
    sizes = {"nodes": NODES, "edges": EDGES, "graphs": GRAPHS}
    loader = DataLoader(train, batch_sampler=sampler, pad_to=sizes, output="graph_batch", device=DEVICE)
    print(f"{len(loader)} batches an epoch, in which {train.num_nodes / (len(loader) * NODES):.0%} of nodes are real")

    # Batch norm would count the padding nodes in its statistics.
    model = GIN(COLOURS, 1, layers=2, batch_norm=False).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)

    def masked_loss(batch):
        errors = (model(batch) - batch.y)[:, 0].square()
        return (errors * batch.graph_mask).sum() / batch.graph_mask.sum()

    mode = "reduce-overhead" if DEVICE.type == "cuda" and args.backend == "inductor" else None
    compiled_loss = torch.compile(masked_loss, fullgraph=True, dynamic=False, backend=args.backend, mode=mode)

    for epoch in range(1, args.epochs + 1):
        total = 0
        for batch in loader:
            optimizer.zero_grad()
            loss = compiled_loss(batch)
            loss.backward()
            optimizer.step()
            total += loss.detach()
        print(f"epoch {epoch}/{args.epochs}: loss {total / len(loader):.4f}", flush=True)

    test = test.to(DEVICE)
    with torch.inference_mode():
        error, baseline = ((each - test.y).square().mean().sqrt() for each in (model(test), train.y.mean()))
    print(f"held-out RMSE: {error:.3f} (predicting the mean: {baseline:.3f})")
    print(f"compilations: {counters['stats']['unique_graphs']}")


if __name__ == "__main__":
    main()
