"""Writes a program as text for people to read.

`%k` is `program.nodes[k]`. `i0`, `i1`, ... are a node's axes, and after them those that it reduces.
In a scatter they run over its extent. `t0`, `t1`, ... are values that one node uses more than once.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from jaxsgd.engines.lanes.expr import Expr, subexpressions
from jaxsgd.engines.lanes.graph import (
    Block,
    Final,
    Input,
    LaneProgram,
    LoopCarry,
    Map,
    Node,
    Reduce,
    Scatter,
    expressions,
)

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%"},
    **{"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<="},
}


def show(program: LaneProgram) -> str:
    """The whole program, with the body of each loop indented."""
    printer = Printer(program)
    outputs = ", ".join(printer.name(port.node) for port in program.outputs)
    return "\n".join([*printer.block(program.block), f"return {outputs}"])


class Printer:
    """Writes the parts of one program, which need not be valid."""

    def __init__(self, program: LaneProgram) -> None:
        self._numbers = {node: k for k, node in enumerate(program.nodes)}
        self._inputs = {port.node: k for k, port in enumerate(program.inputs)}
        self._blocks: dict[Block, list[Node]] = {}
        for node in program.nodes:
            self._blocks.setdefault(node.block, []).append(node)

    def name(self, node: Node) -> str:
        return f"%{self._numbers.get(node, '?')}"

    def block(self, block: Block) -> Iterator[str]:
        """Its lines. A loop comes just before its results, and so after all that was hoisted."""
        shown = {block}
        for node in self._blocks.get(block, ()):
            if isinstance(node, Final) and (body := node.carry.block) not in shown:
                shown.add(body)
                yield f"while {self.name(body.carries[0])}:"
                yield from (f"  {line}" for line in self.block(body))
            yield from self.node(node)

    def node(self, node: Node) -> list[str]:
        """The line that defines `node`, and one for each value that it uses more than once."""
        roots = expressions(node)
        parts = subexpressions(roots)
        uses = Counter([*roots, *(arg for e in parts for arg in e.args)])
        texts: dict[Expr, str] = {}
        shared: list[str] = []
        for e in parts:
            texts[e] = self._expression(e, texts)
            is_short = e.op in ("const", "axis") or (e.op == "load" and e.depth <= 1)
            is_place = isinstance(node, Scatter) and e is roots[0]
            if uses[e] > 1 and not (is_short or is_place):
                name = f"t{len(shared)}"
                shared.append(f"    where {name} = {texts[e]}")
                texts[e] = name
        kind = _dtype(node.dtype) + (_list(node.shape) if node.shape else "")
        definition = self._definition(node, [texts[e] for e in roots])
        return [f"{self.name(node)}: {'varying ' * node.varying}{kind} = {definition}", *shared]

    def _definition(self, node: Node, texts: list[str]) -> str:
        if isinstance(node, Map):
            return f"{'copy' if node.private else 'map'} {texts[0]}"
        if isinstance(node, Reduce):
            return f"reduce {node.op} over {_list(node.extent)} of {texts[0]}"
        if isinstance(node, Scatter):
            return f"scatter over {_list(node.extent)} of {texts[0]} <- {texts[1]}"
        if isinstance(node, LoopCarry):
            return f"carry {self.name(node.first)} then {self.name(node.next)}"
        if isinstance(node, Final):
            return f"final {self.name(node.carry)}"
        if isinstance(node, Input) and node.value is not None:
            first = [str(x) for x in node.value.flat[:4]]
            return f"constant {_list(first + ['...'] * (node.value.size > len(first)))}"
        return f"input {self._inputs.get(node, '?')}"

    def _expression(self, e: Expr, texts: dict[Expr, str]) -> str:
        args = [texts[arg] for arg in e.args]
        if e.op == "const":
            return str(e.param)
        if e.op == "axis":
            return f"i{e.param[0]}"
        if e.op == "load":
            return self.name(e.param) + (_list(args) if args else "")
        if e.op in _INFIX:
            nested = [arg.op in _INFIX and " " in texts[arg] for arg in e.args]
            sides = (f"({text})" if wrap else text for text, wrap in zip(args, nested, strict=True))
            return f" {_INFIX[e.op]} ".join(sides)
        names = {"convert": _dtype(e.dtype), "bitcast": f"as_{_dtype(e.dtype)}", "call": e.param}
        return f"{names.get(e.op, e.op)}({', '.join(args)})"


def _dtype(dtype: np.dtype) -> str:
    return f"{dtype.kind}{8 * dtype.itemsize}" if dtype.kind in "fiu" else dtype.name


def _list(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"
