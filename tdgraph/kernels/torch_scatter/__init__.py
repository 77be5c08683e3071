"""The torch-scatter back end, which only `TDGRAPH_BACKEND` chooses."""
