"""Train on several processes with DistributedDataParallel: one a GPU if there are GPUs, else on the CPU.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py

`BudgetSampler` gives every rank the same number of steps and nearly the same load, and each graph to one rank.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import COLOURS, GIN, coloured_graphs, command_line, hold_out
from torch.nn.parallel import DistributedDataParallel

from tdgraph import BudgetSampler, DataLoader


def main():
    args = command_line(__doc__, graphs=2000, epochs=10, max_nodes=512).parse_args()
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # every rank must hold the same data set
    train, test = hold_out(coloured_graphs(args.graphs))
    sampler = BudgetSampler(train, max_nodes=args.max_nodes, shuffle=True)
    loader = DataLoader(train, batch_sampler=sampler, output="graph_batch", device=device)
    model = GIN(COLOURS, 1, layers=2, batch_norm=False).to(device)
    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=args.epochs * len(loader))

    # Batches differ in their number of graphs. Dividing by a constant gives every graph the same weight.
    graphs_a_batch = len(train) / (len(loader) * ranks)
    for epoch in range(1, args.epochs + 1):
        totals = torch.zeros(2, device=device)
        for batch in loader:  # the loader takes a new packing at each epoch
            loss = F.mse_loss(parallel(batch), batch.y, reduction="sum")
            optimizer.zero_grad()
            (loss / graphs_a_batch).backward()
            optimizer.step()
            schedule.step()
            totals[0] += loss.detach()
            totals[1] += batch.num_graphs
        dist.all_reduce(totals)
        if rank == 0:
            print(f"epoch {epoch}/{args.epochs}: loss {totals[0] / totals[1]:.4f} over {totals[1]:.0f} graphs")

    if rank == 0:
        test = test.to(device)
        with torch.inference_mode():
            error, baseline = ((each - test.y).square().mean().sqrt() for each in (model(test), train.y.mean()))
        print(f"held-out RMSE: {error:.3f} (predicting the mean: {baseline:.3f})")

    del parallel  # if DDP outlives a gloo group, torch can deadlock while freeing it
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
