"""Keep graphs as observations in a TorchRL replay buffer, and learn from it, on a GPU if there is one.

    python examples/replay_buffer.py

The game has one move: the agent sees a graph of coloured nodes and names a colour, and its reward is the number of
nodes that have it. Graphs differ in size, so they need a `ListStorage`, with `collate` to join a sample.
"""

import torch
import torch.nn.functional as F
from common import COLOURS, DEVICE, GIN, coloured_graphs, command_line
from torchrl.data import ListStorage, ReplayBuffer

from tdgraph import collate


def play(graphs, action):
    """The rewards [B] of one action for each graph."""
    return graphs.pool("x", "sum").gather(1, action[:, None])[:, 0]


def main():
    args = command_line(__doc__, steps=300, capacity=1000).parse_args()
    torch.manual_seed(0)
    buffer = ReplayBuffer(storage=ListStorage(args.capacity), collate_fn=collate, batch_size=32)
    model = GIN(COLOURS, COLOURS, layers=1, batch_norm=False).to(DEVICE)  # the value of each action
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    for step in range(1, args.steps + 1):
        # The action and the reward travel with the observation, as fields of the graph.
        seen = coloured_graphs(8)
        seen.set_field("action", torch.randint(COLOURS, (len(seen),)), level="graph")
        seen.set_field("reward", play(seen, seen.action), level="graph")
        buffer.extend(list(seen))

        batch = buffer.sample().to(DEVICE)
        loss = F.smooth_l1_loss(model(batch).gather(1, batch.action[:, None])[:, 0], batch.reward)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step}/{args.steps}: loss {loss:.4f}, {len(buffer)} graphs in the buffer")

    test = coloured_graphs(200).to(DEVICE)
    with torch.inference_mode():
        reward, counts = play(test, model(test).argmax(1)).mean(), test.pool("x", "sum")
    print(f"mean reward: {reward:.2f} (at random: {counts.mean():.2f}, at best: {counts.amax(1).mean():.2f})")


if __name__ == "__main__":
    main()
