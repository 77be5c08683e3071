"""Attention over a dense batch. A padding key gets a bias of minus infinity, and so no weight."""

from __future__ import annotations

import math
from typing import Any

from tdgraph.static.graph import Node, varies
from tdgraph.static.padder import Padder, rule


@rule("tdgraph::dense_attention tdgraph::dense_attention_with_dropout tdgraph::dense_attention_backward")
def dense_attention(pad: Padder, node: Node) -> Any:
    """Padding queries must be finite too, since the gradient of a key is a sum over them."""
    query, keys, bias = node["query"], node["key"].shape[2], node["bias"]
    pad.require_equal(keys, node["value"].shape[2])
    padded: dict[str, Any] = {
        name: pad.filled(node[name], 0, [2]) for name in ("grad", "query", "key", "value", "out") if name in node.args
    }
    padded |= {"sums": pad.filled(node["sums"], math.inf, [2])} if "sums" in node.args else {}
    bias = bias and pad.filled(bias, 0, [2])
    if varies(keys):
        bias = pad[query].new_zeros((1, 1, 1, pad.capacity(keys))) if bias is None else bias
        bias = bias.masked_fill(pad.is_padding(keys), -math.inf)
    return pad.run(node, bias=bias, **padded)
