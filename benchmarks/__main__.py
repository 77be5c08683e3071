"""Measure tdgraph beside PyG, tensordict, torch-scatter and the floor of copying the bytes.

Results are compared with a peer's before they are timed side by side.
Each row is printed as it is measured. The tables go to OUT/results.md, and a plot to OUT/results.png.
"""

import argparse
import importlib
import importlib.metadata
import importlib.util
import platform
from pathlib import Path

import torch

from benchmarks import gpu, replay
from benchmarks.data import Datasets
from benchmarks.plot import plot
from benchmarks.timing import Settings

SECTIONS = (
    "pipelines",
    "loading",
    "transforms",
    "neighbors",
    "operations",
    "pooling",
    "training",
    "replay",
    "layers",
    "budgets",
    "datasets",
    "files",
    "disk",
    "startup",
    "gpu",
)
NAMES = (*SECTIONS, *(f"gpu.{part}" for part in gpu.PARTS), *(f"replay.{part}" for part in replay.PARTS))


def describe_machine():
    info = Path("/proc/cpuinfo")
    models = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    names = ("torch", "torch_geometric", "tensordict", "numba", "torch_scatter", "triton")
    parts = [f"{models[0].split(': ')[1]} ({len(models)} cores)" if models else platform.processor()]
    parts += [torch.cuda.get_device_name()] if torch.cuda.is_available() else []
    parts += [f"{name} {importlib.metadata.version(name)}" for name in names if importlib.util.find_spec(name)]
    return f"{', '.join(parts)}; torch threads: {torch.get_num_threads()}"


def main(argv=None):
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(NAMES)}; all by default")
    parser.add_argument("--root", type=Path, help="where PyG keeps its data sets; without it, graphs are generated")
    parser.add_argument("--quick", action="store_true", help="tiny inputs and no repeats, to check that it runs")
    parser.add_argument("--patience", type=float, default=1, help="a factor on every time limit")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"))
    args = parser.parse_args(argv)
    if unknown := set(args.sections) - set(NAMES):
        parser.error(f"unknown sections: {', '.join(unknown)}")
    if not 0 < args.patience <= 1000:
        parser.error("--patience must be above 0, and at most 1000")
    if any(name.startswith("gpu") for name in args.sections) and not (torch.cuda.is_available() or args.quick):
        parser.error("the gpu section needs a CUDA device. With --quick it runs on the CPU, as a check")

    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    args.out.mkdir(parents=True, exist_ok=True)
    settings, datasets, tables = Settings(args.quick, args.out, args.patience), Datasets(args.root, args.quick), []
    text = describe_machine() + "\n"
    print(text, end="", flush=True)
    for name in args.sections or SECTIONS[: None if torch.cuda.is_available() else -1]:
        section, *parts = name.split(".")
        options = {"parts": parts} if parts else {}
        for table in importlib.import_module(f"benchmarks.{section}").run(datasets, settings, **options):
            tables.append(table)
            if table.note:
                print(f"\n{table.note}", flush=True)
            text += f"\n{table}"
            (args.out / "results.md").write_text(text, encoding="utf-8")
    plot(tables, args.out / "results.png")


if __name__ == "__main__":
    main()
