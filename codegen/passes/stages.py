"""Splits a learner or a filter into stages, which run one after another and each become a function of the C."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Set

from ..ir.entries import Entry
from ..ir.graph import Node, NodeName, users_of


def stages_of(entry: Entry, model_labels: Set[str], default: str) -> dict[Node, str]:
    """Each node's stage, in the order to run them. A stage is a named() scope that is not one of the model's own.

    The model's nodes, and derivatives, go with the first stage that needs them.
    """
    scopes = {
        node: node.label
        for node in entry.nodes
        if node.operands and node.label and node.label not in model_labels and not isinstance(node.label, NodeName)
    }
    names = _in_order(entry, scopes) or [default]
    users, ranks = users_of(entry.nodes), dict[Node, int]()
    for node in reversed(entry.nodes):
        first_use = min((ranks[user] for user in users[node]), default=len(names) - 1)
        ranks[node] = names.index(scopes[node]) if node in scopes else first_use
    for node in entry.nodes:  # where two scopes need each other, what has to wait joins the later one
        ranks[node] = max(ranks[other] for other in (node, *node.operands))
    return {node: names[ranks[node]] for node in sorted(entry.nodes, key=ranks.__getitem__)}


def _in_order(entry: Entry, scopes: dict[Node, str]) -> list[str]:
    """Each scope after those that it needs."""
    sources: dict[Node, dict[str, None]] = {}
    needs = defaultdict[str, dict[str, None]](dict)
    for node in entry.nodes:
        sources[node] = {name: None for operand in node.operands for name in sources[operand]}
        if node in scopes:
            needs[scopes[node]] |= sources[node]
            sources[node] = {scopes[node]: None}

    def after_its_needs(name: str) -> list[str]:
        if name not in needs:
            return []
        return [*(earlier for needed in needs.pop(name) for earlier in after_its_needs(needed)), name]

    return [name for scope in list(needs) for name in after_its_needs(scope)]
