"""`TrainStep`: a replay of the model, the loss in Python, and the optimizer's step of update.py."""

from tdgraph.training.step import TrainStep

__all__ = ["TrainStep"]
