"""Time contestants in turn, and print tables."""

import gc
import json
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from jaxsgd.engines import hardware


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds until the function's result is on the host, and that result."""
    start = time.perf_counter()
    result = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, function())
    return time.perf_counter() - start, result


def first_call(function: Callable[[], Any]) -> float:
    """The seconds of a call that is not charged for collecting the garbage of the imports."""
    gc.collect()
    return timed(function)[0]


def alternate(
    contestants: Mapping[str, Callable[[], float]], rounds: int
) -> dict[str, list[float]]:
    """Take one timing from each contestant in every round, in an order that keeps reversing."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for index in range(rounds):
        for name in list(contestants)[:: -1 if index % 2 else 1]:
            times[name].append(contestants[name]())
    return times


def race(contestants: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    """`alternate` for functions that are yet to be timed."""
    return alternate({name: lambda f=f: timed(f)[0] for name, f in contestants.items()}, rounds)


def ratio(slower: Sequence[float], faster: Sequence[float]) -> float:
    """The median over rounds of one contestant's time over another's."""
    return statistics.median(a / b for a, b in zip(slower, faster, strict=True))


def in_new_process(module: str, *arguments: Any) -> Any:
    """Run a benchmark module, and parse the JSON on the last line that it prints."""
    command = [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def show_time(seconds: float | Sequence[float]) -> str:
    value = statistics.median(seconds) if isinstance(seconds, Sequence) else seconds
    return f"{value:.2f} s" if value >= 1 else f"{value * 1e3:.3g} ms"


def print_machine() -> None:
    device = jax.devices()[0]
    where = (
        f"{hardware.cores()} {platform.machine()} cores"
        if device.platform == "cpu"
        else device.device_kind
    )
    print(f"JAX {jax.__version__}, Optax {optax.__version__}, {where}")


def print_header(*names: str) -> None:
    print()
    print_row(names)
    print("|---" + "|--:" * (len(names) - 1) + "|")


def print_row(cells: Iterable[Any]) -> None:
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)
