"""All that depends on this processor: its vectors, its floating-point mode and machine code."""

import ctypes
import functools
import platform
from collections.abc import Callable

import llvmlite.binding as llvm

from jaxsgd.engines.lanes import tuning
from jaxsgd.engines.lanes.graph import Unsupported

# For each architecture, IR that turns on flush-to-zero as XLA does, IR that restores the old
# mode, and the declarations that they need.
_X86 = (
    """%slot = alloca i32
    call void @llvm.x86.sse.stmxcsr(ptr %slot)
    %old = load i32, ptr %slot
    %new = or i32 %old, u0x8040
    store i32 %new, ptr %slot
    call void @llvm.x86.sse.ldmxcsr(ptr %slot)""",
    """store i32 %old, ptr %slot
    call void @llvm.x86.sse.ldmxcsr(ptr %slot)""",
    """declare void @llvm.x86.sse.stmxcsr(ptr)
    declare void @llvm.x86.sse.ldmxcsr(ptr)""",
)
_ARM = (
    """%old = call i64 @llvm.aarch64.get.fpcr()
    %new = or i64 %old, u0x1000000
    call void @llvm.aarch64.set.fpcr(i64 %new)""",
    "call void @llvm.aarch64.set.fpcr(i64 %old)",
    """declare i64 @llvm.aarch64.get.fpcr()
    declare void @llvm.aarch64.set.fpcr(i64)""",
)
_FLUSH = {"x86_64": _X86, "amd64": _X86, "aarch64": _ARM, "arm64": _ARM}

_ENTRY = """
define void @run_blocks(ptr %scratch, ptr %table, i64 %blocks) nounwind {{
entry:
    {0}
    br label %loop
loop:
    %block = phi i64 [0, %entry], [%next, %loop]
    call void @run(ptr %scratch, ptr %table, i64 %block)
    %next = add i64 %block, 1
    %more = icmp slt i64 %next, %blocks
    br i1 %more, label %loop, label %done
done:
    {1}
    ret void
}}
{2}
attributes #0 = {{ noinline nounwind "denormal-fp-math"="preserve-sign,preserve-sign" }}
"""
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


def supported() -> bool:
    """Whether kernels can run on this processor."""
    return platform.machine().lower() in _FLUSH


@functools.cache
def _features() -> llvm.FeatureMap:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_features()


def vector_bytes() -> int:
    """The size of a vector register: 64 with AVX-512, 32 with AVX2, otherwise 16."""
    return 64 if _features().get("avx512f") else 32 if _features().get("avx2") else 16


def vector_registers() -> int:
    return 32 if vector_bytes() == 64 or _FLUSH.get(platform.machine().lower()) is _ARM else 16


def _machine() -> llvm.TargetMachine:
    features = _features().flatten()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(),
        features=features,
        opt=tuning.CODEGEN_LEVEL,
        reloc="pic",
        codemodel="small",  # Constants become memory operands, and take no address register.
        jit=True,
    )


def _parse(source: str) -> llvm.ModuleRef:
    if not supported():
        raise Unsupported(f"the {platform.machine()} architecture")
    module = llvm.parse_assembly(source + _ENTRY.format(*_FLUSH[platform.machine().lower()]))
    module.verify()
    return module


def load(source: str) -> Callable[[int, object, int], None]:
    """Compiles IR that defines `@run`, to a function that calls it for one block after another.

    The function takes the scratch memory, the table of arguments and a positive number of blocks.
    It releases the GIL.
    """
    # llvmlite's own memory manager keeps code and constants close, as the small model needs.
    engine = llvm.create_mcjit_compiler(_parse(source), _machine(), use_lmm=True)
    engine.finalize_object()
    function = _SIGNATURE(engine.get_function_address("run_blocks"))
    vars(function)["engine"] = engine  # The code lives as long as its engine does.
    return function


def assembly(source: str) -> str:
    """The machine code of `load(source)`, as text."""
    return _machine().emit_assembly(_parse(source))
