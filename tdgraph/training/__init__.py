"""`TrainStep`.

step.py chooses what runs. layout.py and buffers.py pad a batch into fixed memory, and passes.py runs the model on
that. program.py replays those passes, and compares them with the plain loop of job.py, by checks.py and watch.py.
update.py has the optimizer, and capture.py all that needs a GPU.
"""

from tdgraph.training.step import TrainStep

__all__ = ["TrainStep"]
