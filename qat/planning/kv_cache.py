"""Finds the keys and values that attention reads, which a server keeps in its KV cache.

With one stored range for each, rounding them as they are read gives the values that were rounded as they were written.
"""

from __future__ import annotations

from qat.intercept.dataflow import reachable
from qat.planning.analysis import Analysis

KEYS, VALUES = "k", "v"


def cached_operands(analysis: Analysis) -> dict[tuple[str, int], str]:
    """`KEYS` or `VALUES`, by node and slot. Attention is one op, or two products with a softmax between them."""
    flow, found = analysis.flow, {}

    def is_product(key: str) -> bool:
        operands = flow.nodes[key].operands if flow.is_kind(key, "matmul") else ()
        return len(operands) == 2 and all(map(analysis.is_activation, operands))

    def sources(key: str) -> list[str]:
        return [] if key in analysis.layers or flow.is_kind(key, "matmul", "attention") else list(flow.sources(key))

    for key, node in flow.nodes.items():
        if key not in analysis.deployed or analysis.float_reason(key) or node.outside:
            continue
        if node.kind == "attention":
            found.update({(key, 1): KEYS, (key, 2): VALUES})
        elif is_product(key):
            softmaxes = [step for step in reachable(node.operands[0].sources, sources) if flow.is_kind(step, "softmax")]
            if scores := list(filter(is_product, reachable(softmaxes, sources))):
                found.update({(key, 1): VALUES, **{(product, 1): KEYS for product in scores}})
    return found
