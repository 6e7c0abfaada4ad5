"""All that depends on the processor: its vectors, its tuning, and how code is loaded on it."""

import ctypes
import dataclasses
import functools
import platform
import sys
from collections.abc import Callable
from typing import NamedTuple, Self

import llvmlite.binding as llvm

from jaxsgd.engines import hardware
from jaxsgd.engines.lanes.graph import Unsupported
from jaxsgd.engines.lanes.tuning import Tuning

Entry = Callable[[int, object, int, int], None]


class _Architecture(NamedTuple):
    flush: str  # IR that turns on flush-to-zero, as XLA does.
    restore: str  # IR that puts the old mode back.
    pause: str  # IR for one turn of a wait.
    definitions: str
    options: dict[str, str]


_X86 = _Architecture(
    flush="""%slot = alloca i32
    call void @llvm.x86.sse.stmxcsr(ptr %slot)
    %old = load i32, ptr %slot
    %new = or i32 %old, u0x8040
    store i32 %new, ptr %slot
    call void @llvm.x86.sse.ldmxcsr(ptr %slot)""",
    restore="""store i32 %old, ptr %slot
    call void @llvm.x86.sse.ldmxcsr(ptr %slot)""",
    pause="call void @llvm.x86.sse2.pause()",
    # The loader puts the math library's addresses in writable memory, but does not reserve any for
    # them. One writable byte makes it reserve a page.
    definitions="""declare void @llvm.x86.sse.stmxcsr(ptr)
    declare void @llvm.x86.sse.ldmxcsr(ptr)
    declare void @llvm.x86.sse2.pause()
    @writable = global i8 1""",
    # Constants then become memory operands, with no register spent on their addresses.
    options={"reloc": "pic", "codemodel": "small"},
)
_ARM = _Architecture(
    flush="""%old = call i64 @llvm.aarch64.get.fpcr()
    %new = or i64 %old, u0x1000000
    call void @llvm.aarch64.set.fpcr(i64 %new)""",
    restore="call void @llvm.aarch64.set.fpcr(i64 %old)",
    pause="call void @llvm.aarch64.hint(i32 1)",
    definitions="""declare i64 @llvm.aarch64.get.fpcr()
    declare void @llvm.aarch64.hint(i32)
    declare void @llvm.aarch64.set.fpcr(i64)""",
    options={},
)
_ARCHITECTURES = {"x86_64": _X86, "aarch64": _ARM, "arm64": _ARM}

_ENTRY = """
define void @enter(ptr %scratch, ptr %table, i64 %blocks, i64 %thread) nounwind {{
    {flush}
    call void @main(ptr %scratch, ptr %table, i64 %blocks, i64 %thread)
    {restore}
    ret void
}}
define internal void @pause_briefly() nounwind {{
    {pause}
    ret void
}}
{definitions}
attributes #0 = {{ noinline nounwind "denormal-fp-math"="preserve-sign,preserve-sign" }}
"""
_SIGNATURE = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64
)


@dataclasses.dataclass(frozen=True)
class Target:
    """A kind of processor. The compiler and the engine learn of it from here alone.

    Attributes:
        machine, cpu, features: What `platform` and LLVM call it.
        vector_bytes: The size of a vector register: 64 with AVX-512, 32 with AVX2, otherwise 16.
        registers: The number of them.
        cache_bytes: A core's level 2 cache.
    """

    machine: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    cache_bytes: int
    tuning: Tuning = Tuning()  # noqa: RUF009

    @classmethod
    def of(cls, machine: str, cpu: str, features: str = "") -> Self:
        """`features` is a list in LLVM's form, such as `"+avx2,+fma"`."""
        if machine not in _ARCHITECTURES:
            raise Unsupported("this operating system or processor")
        listed = features.split(",")
        size = 64 if "+avx512f" in listed else 32 if "+avx2" in listed else 16
        registers = 32 if size == 64 or _ARCHITECTURES[machine] is _ARM else 16
        return cls(machine, cpu, features, size, registers, hardware.cache_bytes())

    def hurried(self) -> Self:
        """The same, for code that hardly runs. It compiles three times as fast, and runs slowly."""
        tuning = self.tuning._replace(codegen_level=0, hot_depth=sys.maxsize)
        return dataclasses.replace(self, tuning=tuning)

    def load(self, source: str) -> Entry:
        """Compiles IR that defines `@main`, to a function that calls it with the GIL released."""
        # llvmlite's own memory manager keeps the code within reach of its constants.
        engine = llvm.create_mcjit_compiler(*self._prepare(source), use_lmm=True)
        engine.finalize_object()
        function = _SIGNATURE(engine.get_function_address("enter"))
        vars(function)["engine"] = engine  # The code lives as long as its engine does.
        return function

    def assembly(self, source: str) -> str:
        """The machine code of `load(source)`, as text."""
        module, machine = self._prepare(source)
        return machine.emit_assembly(module)

    def _prepare(self, source: str) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        architecture = _ARCHITECTURES[self.machine]
        module = llvm.parse_assembly(source + _ENTRY.format(**architecture._asdict()))
        module.verify()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            self.cpu, self.features, opt=self.tuning.codegen_level, jit=True, **architecture.options
        )
        return module, machine


@functools.cache
def host() -> Target:
    """This machine. It must be x86-64 or 64-bit Arm, and not run Windows."""
    features = llvm.get_host_cpu_features().flatten()
    return Target.of(platform.machine(), llvm.get_host_cpu_name(), features)
