"""Uses one Program inside another."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ..errors import InputError
from ..ir.graph import Interval, Node
from ..ir.program import Program
from ..passes.substitution import substituted
from .functions import clip
from .value import Operand, Value, lift, variable_value


def substitute(values: Iterable[Value], replacements: Mapping[Value, Operand]) -> list[Value]:
    """The same functions, with other values in place of some inputs or states."""
    values = list(values)
    nodes = substituted([value.node for value in values], replacement_nodes(replacements))
    return [Value(node, value.shape) for node, value in zip(nodes, values, strict=True)]


def replacement_nodes(replacements: Mapping[Value, Operand]) -> dict[Node, Node]:
    nodes = {old.node: lift(new).node for old, new in replacements.items()}
    for old, new in nodes.items():
        if old.size != new.size:
            raise InputError(f"{old.title} has {old.size} elements, but its replacement has {new.size}.")
    return nodes


def call(
    program: Program, inputs: Sequence[Operand], states: Mapping[str, Value] | None = None, entry: str = "step"
) -> tuple[dict[str, Value], dict[Value, Value]]:
    """A program's outputs by name, and the next value of each state that it changes, as `entry()` takes them.

    `states` stands in for the program's states of those names; the others stay its own. Everything saturates to its
    range as it does in the program by itself. A learner's target is its last input. Each call is written out in the C.
    """
    if entry not in program.entries:
        raise InputError(f"there is no entry '{entry}' to call. Choose among {', '.join(program.entries)}.")
    called = program.entries[entry]
    own = {node.data.name: node for node in program.states}
    if unknown := sorted(set(states or ()) - set(own)):
        raise InputError(f"the program has no state '{unknown[0]}'. Its states are {sorted(own)}.")
    if adaptive := [name for name in states or () if own[name].data.role in ("weights", "covariance")]:
        raise InputError(f"nothing can stand in for '{adaptive[0]}', which is learned. Leave it out of `states`.")
    kept = {node: (states or {}).get(name, variable_value(node)) for name, node in own.items()}
    given = [lift(value) for value in inputs]
    sizes, wanted = ([x.size for x in side] for side in ([*given, *kept.values()], [*called.arguments, *kept]))
    if sizes != wanted:
        raise InputError(f"'{entry}' takes inputs and then states of {wanted} elements, not {sizes}.")
    arguments = {node: _within(x.node, node.data.range) for node, x in zip(called.arguments, given, strict=True)}
    moved = {node: value.node for node, value in kept.items() if value.node is not node}
    results = iter(substituted([*called.outputs.values(), *called.updates.values()], arguments | moved))
    outputs = {s.name: Value(_within(next(results), s.range), s.shape) for s in called.outputs}
    return outputs, {kept[s]: Value(_within(next(results), s.data.range), kept[s].shape) for s in called.updates}


def _within(node: Node, limits: Interval | None) -> Node:
    return node if limits is None else clip(Value(node, (node.size,)), *limits).node
