"""Stage one: from a jaxpr to the normal form of `graph.py`.

Calls are inlined, `while`, `scan` and `cond` become one kind of loop, and every other primitive
goes through its rule. All that the compiler cannot do is found here.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxsgd.core.jaxprs import CALLS, open_jaxpr, scan_operands, split, while_operands
from jaxsgd.engines.lanes import expr as ex
from jaxsgd.engines.lanes import threefry
from jaxsgd.engines.lanes.expr import BOOL, INDEX
from jaxsgd.engines.lanes.graph import Array, Builder, LaneProgram, Port, Unsupported, full
from jaxsgd.engines.lanes.rules import ELEMENTWISE, RULES, Out, halves, put, take
from jaxsgd.engines.lanes.rules.halves import HALVES

__all__ = ["LaneProgram", "Unsupported", "normalize"]

Flags = tuple[bool, ...]

_DTYPES = frozenset(
    map(np.dtype, ("bool", "f4", "f8", *(kind + size for kind in "iu" for size in "1248")))
)
_THREEFRY = "key<fry>"
# Placement means nothing to one thread.
_PLACEMENT = frozenset(("sharding", "out_sharding"))
# Options that no rule declares, and the values at which they ask for nothing more. Each
# elementary function has one implementation, which is therefore also the most accurate.
_OPTIONS = {"accuracy": (None, *jax.lax.AccuracyMode), "out_dtype": (None,), "order": (None,)}

CONTROL = {
    "while": {"cond_jaxpr", "cond_nconsts", "body_jaxpr", "body_nconsts"},
    "scan": {"jaxpr", "length", "reverse", "unroll", "num_consts", "num_carry", "ft_in", "ft_out"},
    "cond": {"branches", "branches_platforms"},
    "custom_linear_solve": {"const_lengths", "jaxprs"},
}


def normalize(closed_jaxpr: ClosedJaxpr, varying: Sequence[bool]) -> LaneProgram:
    """Translates the jaxpr of one run. `varying[i]` says that input `i` differs between lanes.

    Raises:
        Unsupported: naming the first primitive, parameter or dtype that has no translation.
    """
    avals = closed_jaxpr.in_avals
    if len(varying) != len(avals):
        raise ValueError(
            f"varying has {len(varying)} flags for {len(avals)} inputs. Give one each."
        )
    for aval in (*avals, *closed_jaxpr.out_avals):
        if _out(aval).dtype != aval.dtype and aval.dtype not in HALVES:
            raise Unsupported(f"an input or output of dtype {aval.dtype}; pass its key data")
    translator = _Translator()
    inputs = [_input(translator.g, a, bool(v)) for a, v in zip(avals, varying, strict=True)]
    try:
        results = translator.run(closed_jaxpr, [array for _, array in inputs])
    except RecursionError:
        raise Unsupported("calls or loops nested this deeply") from None
    dtypes = [aval.dtype for aval in closed_jaxpr.out_avals]
    results = [_stored(translator.g, *pair) for pair in zip(results, dtypes, strict=True)]
    program = translator.g.finish([port for port, _ in inputs], results)
    return dataclasses.replace(program, outputs=tuple(map(_typed, program.outputs, dtypes)))


def _input(g: Builder, aval: Any, varying: bool) -> tuple[Port, Array]:
    if aval.dtype not in HALVES:
        return g.input(*_out(aval), varying)
    # Words are decoded where they are read, so that taking a batch does not convert the data set.
    port, words = g.input(aval.shape, halves.WORD, varying)
    return _typed(port, aval.dtype), Array(aval.shape, halves.decode(aval.dtype, words.element))


def _stored(g: Builder, x: Array, dtype: np.dtype) -> Array:
    """`x` in the form that the caller's memory holds."""
    return g.elementwise(functools.partial(halves.encode, dtype), x) if dtype in HALVES else x


def _typed(port: Port, dtype: np.dtype) -> Port:
    return halves.HalfPort(port.shape, port.node, dtype) if dtype in HALVES else port


def _out(aval: Any) -> Out:
    dtype = getattr(aval, "dtype", None)
    if not isinstance(aval, jax.core.ShapedArray):
        raise Unsupported(f"a value of type {aval}")
    if dtype in _DTYPES:
        return Out(aval.shape, aval.dtype)
    if dtype in HALVES:
        return Out(aval.shape, halves.SINGLE)
    if str(dtype) == _THREEFRY:
        return Out(aval.shape, threefry.KEY)
    raise Unsupported(f"dtype {dtype}")


def _expand(eqn: JaxprEqn) -> Any:
    """The ordinary primitives behind one of JAX 0.12's high-level ones, such as `searchsorted`."""
    given = [var.aval for var in eqn.invars]
    try:
        traced: Any = jax.jit(functools.partial(eqn.primitive.bind, **eqn.params)).trace(*given)
        body = traced.lojax.jaxpr
    except Exception as error:  # Its expansion is arbitrary code, behind a young interface.
        raise Unsupported(f"the primitive {eqn.primitive.name}") from error
    types = [_out(var.aval) for var in (*eqn.invars, *eqn.outvars)]
    if [*map(_out, body.in_avals), *map(_out, body.out_avals)] != types:
        raise Unsupported(f"{eqn.primitive.name} with types that change when it is expanded")
    return body


def _flags(arrays: Sequence[Array]) -> Flags:
    return tuple(x.varying for x in arrays)


def _is_mapped(loop: JaxprEqn) -> bool:
    """Whether `vmap` has given a `while` one condition for each leading index of its carries."""
    return bool(loop.params["cond_jaxpr"].out_avals[0].shape)


def _choose(g: Builder, which: Array, new: Array, old: Array) -> Array:
    """`new` or `old`, by a bool for each of their leading indices."""
    return g.map(new.shape, lambda i: ex.select(which[i], new[i], old[i]))


class _Variation:
    """Finds which values may differ between lanes, as a loop must know before it is translated."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, Flags], Flags] = {}

    def of_jaxpr(self, jaxpr: Any, flags: Flags) -> Flags:
        key, jaxpr = (id(jaxpr), flags), open_jaxpr(jaxpr)
        if key not in self._known:
            varying = {id(var) for var, flag in zip(jaxpr.invars, flags, strict=True) if flag}
            for eqn in jaxpr.eqns:
                if any(given := tuple(id(var) in varying for var in eqn.invars)):
                    results = zip(eqn.outvars, self.of_equation(eqn, given), strict=True)
                    varying.update(id(var) for var, flag in results if flag)
            self._known[key] = tuple(id(var) in varying for var in jaxpr.outvars)
        return self._known[key]

    def of_equation(self, eqn: JaxprEqn, flags: Flags) -> Flags:
        name = eqn.primitive.name
        if name in CALLS:
            return self.of_jaxpr(eqn.params[CALLS[name]], flags)
        if name == "while":
            ragged, carried = self.of_while(eqn, flags)
            return tuple(ragged or flag for flag in carried)
        if name == "scan":
            return self._settle(eqn.params["jaxpr"], *scan_operands(eqn.params, flags))
        if name == "cond" and not flags[0]:
            results = [self.of_jaxpr(branch, flags[1:]) for branch in eqn.params["branches"]]
            return tuple(map(any, zip(*results, strict=True)))
        return (any(flags),) * len(eqn.outvars)

    def of_while(self, eqn: JaxprEqn, flags: Flags) -> tuple[bool, Flags]:
        """Whether the condition varies, and which carries do among the lanes that still loop."""
        tested, fixed, first = while_operands(eqn.params, flags)
        carried = self._settle(eqn.params["body_jaxpr"], fixed, first, [])
        (ragged,) = self.of_jaxpr(eqn.params["cond_jaxpr"], (*tested, *carried))
        return ragged, (True,) * len(carried) if ragged and _is_mapped(eqn) else carried

    def _settle(self, body: Any, fixed: list[bool], carried: list[bool], rows: list[bool]) -> Flags:
        while True:
            results = self.of_jaxpr(body, (*fixed, *carried, *rows))
            grown = [old or new for old, new in zip(carried, results, strict=False)]
            if grown == carried:
                return (*carried, *results[len(carried) :])
            carried = grown


class _Translator:
    def __init__(self) -> None:
        self.g = Builder()
        self._variation = _Variation()
        self._expansions: list[Any] = []  # Kept alive, since `_Variation` knows jaxprs by `id`.
        # The lanes whose runs reach the code being translated. The others compute it too, on
        # values that it was never meant for, so they must have no say in when a loop ends.
        self._active = full((), True, BOOL)

    def run(self, closed: Any, args: Sequence[Array]) -> list[Array]:
        jaxpr = open_jaxpr(closed)
        values = dict(zip(jaxpr.invars, args, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            values[var] = self._constant(value, var.aval)

        def read(var: Any) -> Array:
            return self._constant(var.val, var.aval) if isinstance(var, Literal) else values[var]

        for eqn in jaxpr.eqns:
            results = self._equation(eqn, [read(var) for var in eqn.invars])
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _run_in(self, active: Array, closed: Any, args: Sequence[Array]) -> list[Array]:
        """`run` for code that only the `active` lanes reach."""
        outer, self._active = self._active, active
        results = self.run(closed, args)
        self._active = outer
        return results

    def _constant(self, value: Any, aval: Any) -> Array:
        out = _out(aval)
        if isinstance(value, jax.core.Tracer):
            raise Unsupported("a constant that an enclosing transformation is tracing")
        if str(aval.dtype) == _THREEFRY:
            words = np.asarray(jax.random.key_data(value)).astype(threefry.KEY)
            value = words[..., 0] << 32 | words[..., 1]
        with np.errstate(over="ignore"):
            if aval.dtype in HALVES:
                value = np.asarray(value).astype(aval.dtype)
            value = np.asarray(value).astype(out.dtype, copy=False)
        return self.g.constant(value) if out.shape else full((), value, out.dtype)

    def _equation(self, eqn: JaxprEqn, args: list[Array]) -> Sequence[Array]:
        name = eqn.primitive.name
        if name in CALLS:
            return self.run(eqn.params[CALLS[name]], args)
        if name == "call_hi_primitive":
            self._expansions.append(body := _expand(eqn))
            return self.run(body, args)
        if name not in RULES and name not in CONTROL:
            raise Unsupported(f"the primitive {name}")
        understood = CONTROL.get(name) or RULES[name].parameters
        for key, value in eqn.params.items():
            if not (key in understood or key in _PLACEMENT or value in _OPTIONS.get(key, ())):
                raise Unsupported(f"{name} with {key}={value}")
        if name in CONTROL:
            return getattr(self, f"_{name}")(eqn, args)
        try:
            outs = [_out(var.aval) for var in eqn.outvars]
            results = halves.translate(self.g, outs[0], eqn, args) if outs else []
        except Unsupported as error:
            raise Unsupported(f"{name} with {error}") from None
        if [(x.shape, x.dtype) for x in results] != outs:
            raise Unsupported(f"{name} with results {[str(var.aval) for var in eqn.outvars]}")
        return results

    def _custom_linear_solve(self, eqn: JaxprEqn, args: list[Array]) -> list[Array]:
        # Of its four functions, the others serve only differentiation.
        _, _, fixed, _, right_side = split(args, *eqn.params["const_lengths"])
        return self.run(eqn.params["jaxprs"].solve, fixed + right_side)

    def _while(self, eqn: JaxprEqn, args: list[Array]) -> list[Array]:
        g, (test_args, body_args, first) = self.g, while_operands(eqn.params, args)
        ragged, varying = self._variation.of_while(eqn, _flags(args))

        def test(active: Array, carried: list[Array]) -> list[Array]:
            """Whether any lane goes on, and which lanes do."""
            (again,) = self._run_in(active, eqn.params["cond_jaxpr"], test_args + carried)
            anywhere = g.reduce("or", (), again.shape, lambda _, r: again[r])
            going = g.elementwise(operator.and_, active, anywhere)
            return [Array((), ex.any_lane(going.element)) if going.varying else going, going]

        def advance(active: Array, carried: list[Array]) -> list[Array]:
            results = self._run_in(active, eqn.params["body_jaxpr"], body_args + carried)
            if not _is_mapped(eqn):
                return results
            (again,) = self._run_in(active, eqn.params["cond_jaxpr"], test_args + carried)
            return [_choose(g, again, *pair) for pair in zip(results, carried, strict=True)]

        def step(state: list[Array]) -> list[Array]:
            carried = advance(self._active, state[1:])
            return [test(self._active, carried)[0], *carried]

        if not ragged:
            return g.loop([test(self._active, first)[0], *first], (False, *varying), step)[1:]

        # A lane keeps its results from the pass in which it ends. A carry that the remaining lanes
        # share, such as a counter, also has a uniform copy, so that indexing by it stays cheap.
        shared = [k for k, flag in enumerate(varying) if not flag]

        def ragged_step(state: list[Array]) -> list[Array]:
            (_, going), kept, copies = split(state, 2, len(first))
            uniform = dict(zip(shared, copies, strict=True))
            carried = advance(going, [uniform.get(k, x) for k, x in enumerate(kept)])
            kept = [_choose(g, going, *pair) for pair in zip(carried, kept, strict=True)]
            return [*test(going, carried), *kept, *(carried[k] for k in shared)]

        state = [*test(self._active, first), *first, *(first[k] for k in shared)]
        flags = [False, True, *[True] * len(first), *[False] * len(shared)]
        return g.loop(state, flags, ragged_step)[2 : 2 + len(first)]

    def _scan(self, eqn: JaxprEqn, args: list[Array]) -> list[Array]:
        g, length = self.g, eqn.params["length"]
        fixed, first, xs = scan_operands(eqn.params, args)
        ys = [Array(x.shape, ex.blank(x.dtype)) for x in (_out(v.aval) for v in eqn.outvars)]

        def step(state: list[Array]) -> list[Array]:
            (_, done), carried, ys = split(state, 2, len(first))
            row = length - 1 - done.element if eqn.params["reverse"] else done.element
            rows = [take(g, x, 0, row) for x in xs]
            carried, rows = split(self.run(eqn.params["jaxpr"], fixed + carried + rows), len(first))
            done = g.elementwise(lambda n: n + 1, done)
            ys = [put(g, y, 0, row, part) for y, part in zip(ys, rows, strict=True)]
            return [g.elementwise(lambda n: n < length, done), done, *carried, *ys]

        state = [full((), length > 0, BOOL), full((), 0, INDEX), *first, *ys[len(first) :]]
        varying = self._variation.of_equation(eqn, _flags(args))
        return g.loop(state, (False, False, *varying), step)[2:]

    def _cond(self, eqn: JaxprEqn, args: list[Array]) -> list[Array]:
        g, branches, (which, *operands) = self.g, eqn.params["branches"], args
        which = g.elementwise(lambda k: ex.clip(k, 0, len(branches) - 1), which)
        if which.element.op == "const":
            return self.run(branches[which.element.param], operands)
        if which.varying:
            masks = [self._active.element & which.element.eq(k) for k in range(len(branches))]
            taken = zip((g.store(Array((), mask)) for mask in masks), branches, strict=True)
            cases = zip(*(self._run_in(*pair, operands) for pair in taken), strict=True)
            return [g.elementwise(ELEMENTWISE["select_n"], which, *case) for case in cases]

        # Each branch is a loop that runs at most once and carries the results. A result that some
        # branch passes through starts as that operand, so the others can update it in place.
        varying = self._variation.of_equation(eqn, _flags(args))
        results = [full(shape, 0, dtype) for shape, dtype in (_out(v.aval) for v in eqn.outvars)]
        passed: dict[int, int] = {}
        for branch in map(open_jaxpr, branches):
            positions = {id(var): k for k, var in enumerate(branch.invars)}
            for j, k in enumerate(positions.get(id(var)) for var in branch.outvars):
                if k is not None and j not in passed and operands[k].varying == varying[j]:
                    passed[j], results[j] = k, operands[k]

        def step(branch: Any, state: list[Array]) -> list[Array]:
            carried = {k: state[1 + j] for j, k in passed.items()}
            inputs = [carried.get(k, x) for k, x in enumerate(operands)]
            return [full((), False, BOOL), *self.run(branch, inputs)]

        for k, branch in enumerate(branches):
            state = [g.store(Array((), which.element.eq(k))), *results]
            body = functools.partial(step, branch)
            results = g.loop(state, (False, *varying), body, hoist=False)[1:]
        return results
