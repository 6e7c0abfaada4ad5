"""All that depends on this processor: its vectors, its floating-point mode and machine code."""

import ctypes
import functools
import platform
from collections.abc import Callable
from typing import NamedTuple

import llvmlite.binding as llvm

from jaxsgd.engines.lanes import tuning
from jaxsgd.engines.lanes.graph import Unsupported


class _Architecture(NamedTuple):
    flush: str  # IR that turns on flush-to-zero, as XLA does.
    restore: str  # IR that puts the old mode back.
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
    # The loader puts the math library's addresses in writable memory, but does not reserve any for
    # them. One writable byte makes it reserve a page.
    definitions="""declare void @llvm.x86.sse.stmxcsr(ptr)
    declare void @llvm.x86.sse.ldmxcsr(ptr)
    @writable = global i8 1""",
    # Constants then become memory operands, with no register spent on their addresses.
    options={"reloc": "pic", "codemodel": "small"},
)
_ARM = _Architecture(
    flush="""%old = call i64 @llvm.aarch64.get.fpcr()
    %new = or i64 %old, u0x1000000
    call void @llvm.aarch64.set.fpcr(i64 %new)""",
    restore="call void @llvm.aarch64.set.fpcr(i64 %old)",
    definitions="""declare i64 @llvm.aarch64.get.fpcr()
    declare void @llvm.aarch64.set.fpcr(i64)""",
    options={},
)
_ARCHITECTURES = {"x86_64": _X86, "aarch64": _ARM, "arm64": _ARM}

_ENTRY = """
define void @run_blocks(ptr %scratch, ptr %table, i64 %blocks) nounwind {{
entry:
    {flush}
    br label %loop
loop:
    %block = phi i64 [0, %entry], [%next, %loop]
    call void @run(ptr %scratch, ptr %table, i64 %block)
    %next = add i64 %block, 1
    %more = icmp slt i64 %next, %blocks
    br i1 %more, label %loop, label %done
done:
    {restore}
    ret void
}}
{definitions}
attributes #0 = {{ noinline nounwind "denormal-fp-math"="preserve-sign,preserve-sign" }}
"""
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


def supported() -> bool:
    """Whether kernels can run here: on x86-64 or 64-bit Arm, and not under Windows."""
    return platform.machine() in _ARCHITECTURES


def _architecture() -> _Architecture:
    if not supported():
        raise Unsupported(f"the {platform.machine()} architecture")
    return _ARCHITECTURES[platform.machine()]


@functools.cache
def _processor() -> tuple[str, llvm.FeatureMap]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features()


def vector_bytes() -> int:
    """The size of a vector register: 64 with AVX-512, 32 with AVX2, otherwise 16."""
    _, features = _processor()
    return 64 if features.get("avx512f") else 32 if features.get("avx2") else 16


def vector_registers() -> int:
    return 32 if vector_bytes() == 64 or _architecture() is _ARM else 16


def _prepare(source: str) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    architecture, (cpu, features) = _architecture(), _processor()
    module = llvm.parse_assembly(source + _ENTRY.format(**architecture._asdict()))
    module.verify()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu, features.flatten(), opt=tuning.CODEGEN_LEVEL, jit=True, **architecture.options
    )
    return module, machine


def load(source: str) -> Callable[[int, object, int], None]:
    """Compiles IR that defines `@run`, to a function that calls it for one block after another.

    The function takes the scratch memory, the table of arguments and a positive number of blocks.
    It releases the GIL.
    """
    # llvmlite's own memory manager keeps the code within reach of its constants.
    engine = llvm.create_mcjit_compiler(*_prepare(source), use_lmm=True)
    engine.finalize_object()
    function = _SIGNATURE(engine.get_function_address("run_blocks"))
    vars(function)["engine"] = engine  # The code lives as long as its engine does.
    return function


def assembly(source: str) -> str:
    """The machine code of `load(source)`, as text."""
    module, machine = _prepare(source)
    return machine.emit_assembly(module)
