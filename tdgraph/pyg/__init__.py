"""From and to PyG's objects.

Three readers turn graphs (read_graphs.py), a data set's storage (read_storage.py) and a batch (read_batch.py)
into drafts, which assemble.py makes a `Packed` of. write.py goes the other way.
"""
