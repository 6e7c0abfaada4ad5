"""Stage four: a compiled program, called on NumPy arrays."""

import ctypes
import functools
import threading

import numpy as np

from jaxsgd.engines.lanes.emit import emit
from jaxsgd.engines.lanes.graph import Input, LaneProgram, Port
from jaxsgd.engines.lanes.mode import WIDTHS, Mode
from jaxsgd.engines.lanes.rules.halves import dtype_of
from jaxsgd.engines.lanes.schedule import schedule
from jaxsgd.engines.lanes.team import Team


class Kernel:
    """Machine code that runs `program` for the mode's `width` runs at a time.

    A varying input has shape `(blocks, width, *shape)` and a uniform one `(blocks, *shape)`. A
    leading 1 shares an input between all blocks. Each output has shape `(blocks, width, *shape)`.

    Uniform inputs whose blocks are C-contiguous are read in place, and so are earlier outputs.
    Other inputs are copied. Any number of threads may call one kernel at once.

    Attributes:
        source: the LLVM IR. `Target.assembly` turns it into machine code to read.
        scratch_bytes: the working memory that each calling thread holds.
    """

    def __init__(self, program: LaneProgram, mode: Mode) -> None:
        if mode.width not in WIDTHS:
            raise ValueError(f"width is {mode.width}. It needs to be one of {WIDTHS}.")
        plan = schedule(program, mode)
        self.program, self.width, self._threads = program, mode.width, mode.threads
        self.source, self.scratch_bytes = emit(plan), plan.scratch_bytes
        self._run = mode.target.load(self.source)
        self._local = threading.local()

        # The table of arguments has an address and a stride for each. Constants fill theirs now.
        self._slots = {node: 2 * k for k, node in enumerate(plan.arguments)}
        self._table = (ctypes.c_int64 * (2 * len(plan.arguments)))()
        for node, slot in self._slots.items():
            if isinstance(node, Input) and node.value is not None:
                self._table[slot] = node.value.ctypes.data

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        ports = self.program.inputs
        if len(arrays) != len(ports):
            raise TypeError(f"the kernel takes {len(ports)} arrays, but was given {len(arrays)}.")
        inputs = [self._prepare(k, np.asarray(array)) for k, array in enumerate(arrays)]
        counts = {len(array) for array in arrays} - {1} or {1}
        if len(counts) > 1:
            raise ValueError(
                f"the inputs disagree on the number of blocks: {sorted(counts)}. "
                "Every first axis needs the same length, or 1."
            )
        (blocks,) = counts
        outputs = [
            np.empty((blocks, *node.shape, self.width if node.varying else 1), node.dtype)
            for node in (port.node for port in self.program.outputs)
        ]

        table = type(self._table).from_buffer_copy(self._table)
        for port, array in zip(ports + self.program.outputs, inputs + outputs, strict=True):
            if (slot := self._slots.get(port.node)) is not None:
                table[slot] = array.ctypes.data
                table[slot + 1] = array.strides[0] if len(array) > 1 else 0
        if blocks:
            self._launch(table, blocks)
        return list(map(self._present, self.program.outputs, outputs))

    def _prepare(self, k: int, array: np.ndarray) -> np.ndarray:
        """Checks input `k` and gives it the kernel's layout: dense blocks with the lanes last."""
        port = self.program.inputs[k]
        shape = (self.width, *port.shape) if port.node.varying else port.shape
        if not array.ndim or array.shape[1:] != shape or array.dtype != dtype_of(port):
            raise ValueError(
                f"input {k} is {array.dtype}{list(array.shape)}. "
                f"It needs to be {dtype_of(port)}[{', '.join(map(str, ('blocks', *shape)))}]."
            )
        if port.node not in self._slots:
            return array
        if not array.strides[0]:
            array = array[:1]
        if port.node.varying:
            array = array.transpose(0, *range(2, array.ndim), 1)
        return array if array[:1].flags.c_contiguous and array.flags.aligned else array.copy()

    def _present(self, port: Port, array: np.ndarray) -> np.ndarray:
        array, shape = array.view(dtype_of(port)), (len(array), self.width, *port.shape)
        if 0 in shape:
            return np.empty(shape, array.dtype)
        array = array.reshape(len(array), *port.shape, -1)
        array = array.transpose(0, -1, *range(1, array.ndim - 1))
        return array if port.node.varying else np.broadcast_to(array, shape)

    def _launch(self, table: object, blocks: int) -> None:
        if not hasattr(self._local, "team"):
            self._local.team = Team(self._threads, self.scratch_bytes)
        team = self._local.team
        team.run(functools.partial(self._run, team.scratch, table, blocks))
