"""Classify heterogeneous graphs, some of which lack a type, on a GPU if there is one.

    python examples/heterogeneous.py

Each generated graph has papers that cite each other, and three in four have authors too. Its class says whether
the first features of all its nodes add up to more than 0, so the model needs both types.
"""

import torch
import torch.nn.functional as F
from common import DEVICE, command_line, hold_out
from torch_geometric.data import HeteroData
from torch_geometric.nn import HeteroConv, SAGEConv

from tdgraph import DataLoader, GraphBatch

WIDTHS = {"paper": 4, "author": 2}
EDGE_TYPES = [("paper", "cites", "paper"), ("author", "writes", "paper"), ("paper", "written_by", "author")]


def bibliography():
    graph, papers, authors = HeteroData(), int(torch.randint(2, 10, ())), int(torch.randint(4, ()))
    graph["paper"].x = torch.randn(papers, WIDTHS["paper"])
    graph["paper", "cites", "paper"].edge_index = torch.randint(papers, (2, papers))
    if authors:
        writes = torch.stack([torch.randint(authors, (papers,)), torch.arange(papers)])
        graph["author"].x = torch.randn(authors, WIDTHS["author"])
        graph["author", "writes", "paper"].edge_index = writes
        graph["paper", "written_by", "author"].edge_index = writes.flip(0)
    graph.y = torch.tensor([int(sum(x[:, 0].sum() for x in graph.x_dict.values()) > 0)])
    return graph


class Model(torch.nn.Module):
    def __init__(self, hidden=32):
        super().__init__()
        self.conv = HeteroConv({kind: SAGEConv((WIDTHS[kind[0]], WIDTHS[kind[2]]), hidden) for kind in EDGE_TYPES})
        self.head = torch.nn.Linear(len(WIDTHS) * hidden, 2)

    def forward(self, batch):
        states = self.conv(batch.x_dict, batch.edge_index_dict)
        # Every type gives [B, hidden], with zeros for a graph that lacks it.
        pooled = batch.pool({kind: h.relu() for kind, h in states.items()}, "sum")
        return self.head(torch.cat([pooled[kind] for kind in WIDTHS], dim=1))


def main():
    args = command_line(__doc__, graphs=1000, epochs=10).parse_args()
    torch.manual_seed(0)
    graphs = GraphBatch.from_pyg([bibliography() for _ in range(args.graphs)])
    print(f"{graphs}\ngraphs with no author: {(graphs.segments('author').lengths == 0).sum()}")
    train, test = hold_out(graphs)

    loader = DataLoader(train, batch_size=32, shuffle=True, output="graph_batch", device=DEVICE)
    model = Model().to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(1, args.epochs + 1):
        total = 0
        for batch in loader:
            loss = F.cross_entropy(model(batch), batch.y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        print(f"epoch {epoch}/{args.epochs}: loss {total / len(loader):.4f}")

    with torch.inference_mode():
        predicted = model(test.to(DEVICE)).argmax(1).cpu()
    accuracy, baseline = ((each == test.y).float().mean() for each in (predicted, train.y.mode().values))
    print(f"held-out accuracy: {accuracy:.3f} (predicting the majority class: {baseline:.3f})")


if __name__ == "__main__":
    main()
