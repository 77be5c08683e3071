"""Static graphs: record plain torch code once, with sizes as formulas, and run it at fixed capacities.

    recording.py   the forward and the backward pass as one graph, by recorder.py and backward.py
    passes/        rewrite that graph to launch fewer kernels
    rules/         how each operator runs on padded tensors, with the tools of padder.py
    program.py     applies the rules at one set of capacities, and gives functions of fixed shapes

Nothing here knows about graphs of nodes and edges, about models, or about CUDA graphs.
"""
