"""`capture`: replays the calls of an unchanged model.

model.py         the public function
replayer.py      for each call: replay, record or run plainly. Its key comes from inputs.py and varying.py
entry.py         the recordings for one key, and how many more it may get
trial.py         records a call, by `static/`, and compares that with the plain call
variant.py       one recording: its guards, with python_state.py, and its replay, with results.py
capacities.py    the sizes that it is padded to. Each has a runner.py
autograd.py      the replay as nodes of autograd's graph
cuda_graphs.py   all that needs a GPU
"""

from tdgraph.graphed.model import capture

__all__ = ["capture"]
