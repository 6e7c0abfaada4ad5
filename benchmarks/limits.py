"""Long and large sweeps: `python -m benchmarks.limits [store scaling python kills ctrl_c]`."""

import argparse
import dataclasses
import json
import pathlib
import random
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any
from unittest import mock

import jax
import numpy as np

import jaxsgd as sg
from benchmarks import timing, workloads
from jaxsgd.engines import hardware
from jaxsgd.engines.lanes import team
from jaxsgd.runtime import tiles
from jaxsgd.storage import writer


def long_mlp(seconds: float) -> workloads.Workload:
    """The digits MLP on 64 rates, with as many epochs as take about this long."""
    work = dataclasses.replace(workloads.mlp(), rates=workloads.rates(64))
    work.sweep()
    epochs = work.epochs * seconds / timing.timed(work.sweep)[0]
    return dataclasses.replace(work, epochs=round(epochs))


def store() -> None:
    """What a store adds to a sweep of a minute."""
    work = long_mlp(60)

    def stored() -> None:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            work.sweep(store=folder)

    times = timing.race({"plain": work.sweep, "stored": stored}, rounds=1)
    timing.print_header("Sweep", "With a store", "Ratio")
    timing.print_row(
        [
            *map(timing.show_time, times.values()),
            f"{timing.ratio(times['stored'], times['plain']):.3f}",
        ]
    )


def scalar_runs(runs: int, steps: int) -> None:
    work = dataclasses.replace(workloads.scalar(), rates=workloads.rates(runs // 100), seeds=100)

    def run() -> None:
        work.sweep(epochs=None, steps=steps, record_every=steps // 10).best("train_loss")

    times = [timing.timed(run)[0] for _ in range(4)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    print(json.dumps([times[0], statistics.median(times[1:]), peak]))


def scaling() -> None:
    """Time and peak memory of the whole process, against runs and steps."""
    timing.print_header("Scalar model, 10 records", "Cold", "Warm", "Peak memory")
    for runs, steps in ((10**5, 1000), (10**6, 1000), (10**5, 10_000)):
        *times, peak = timing.in_new_process("limits", "--child", "scalar", runs, steps)
        timing.print_row(
            [
                f"{runs:,} runs of {steps:,} steps",
                *map(timing.show_time, times),
                f"{peak / 1e6:.0f} MB",
            ]
        )


def python() -> None:
    """The share of the processor's time that a sweep of ten seconds spends outside its kernels.

    The GIL is held for no longer than that. The second column cuts the same sweep for 64 cores.
    """
    inside, run = [], team.Team.run

    def counted(*arguments: Any) -> None:
        began = time.thread_time()
        run(*arguments)
        inside.append(time.thread_time() - began)

    def share(work: workloads.Workload, cores: int) -> str:
        with mock.patch.object(hardware, "cores", return_value=cores):
            work.sweep()
            inside.clear()
            began = time.process_time()
            work.sweep()
        return f"{1 - sum(inside) / (time.process_time() - began):.1%}"

    timing.print_header("Sweep of ten seconds", "Runs", "Python's share", "Cut for 64 cores")
    for name, seeds in (("scalar", 64), ("logreg", 64), ("mlp", 16)):
        work = dataclasses.replace(workloads.ALL[name](), seeds=seeds)
        work = dataclasses.replace(work, epochs=10 * work.epochs)
        work.sweep()
        epochs = work.epochs * 10 / timing.timed(work.sweep)[0]
        work = dataclasses.replace(work, epochs=round(epochs))
        with mock.patch.object(team.Team, "run", counted):
            shares = [share(work, cores) for cores in (hardware.cores(), 64)]
        timing.print_row([name, seeds * len(work.rates), *shares])


def stored_sweep(folder: str, engine: str, epochs: int, call: str = "sweep") -> sg.Result:
    work = dataclasses.replace(workloads.mlp(), rates=workloads.rates(37), seeds=5, epochs=epochs)
    if call == "sweep":
        return work.sweep(store=folder, engine=engine)
    options = {"epochs": epochs, "batch_size": work.batch_size, "engine": engine}
    sg.train(work.problem(), sg.adam(1e-4), store=folder, **options)
    return sg.load(folder)


def start_stored_sweep(
    folder: pathlib.Path, engine: str, epochs: int, kind: str = "plain", call: str = "sweep"
) -> subprocess.Popen[bytes]:
    """Start a sweep in a new process, and return once it has written something."""
    before = set(folder.glob("*.npz"))
    command = [
        sys.executable,
        "-m",
        "benchmarks.limits",
        "--child",
        kind,
        folder,
        engine,
        epochs,
        call,
    ]
    process = subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL)
    while process.poll() is None and not any(
        "index" not in path.name for path in set(folder.glob("*.npz")) - before
    ):
        time.sleep(0.01)
    return process


def kills() -> None:
    """Kill a sweep and a `train` 20 times, every other time as soon as it is seen to be writing."""
    timing.print_header("Call", "Engine", "Kills", "During a write", "Bit-identical")
    for call, engine, epochs in (
        ("sweep", "lanes", 1000),
        ("sweep", "xla", 400),
        ("train", "lanes", 60000),
        ("train", "xla", 16000),
    ):
        moments, killed, torn = random.Random(0), 0, 0
        with tempfile.TemporaryDirectory() as name:
            folder = pathlib.Path(name, "killed")
            for index in range(20):
                with start_stored_sweep(folder, engine, epochs, "hurried", call) as process:
                    time.sleep(moments.uniform(0, 0.3))
                    while (
                        index % 2 and process.poll() is None and not any(folder.glob("*.partial"))
                    ):
                        pass
                    process.kill()
                killed += process.returncode == -signal.SIGKILL
                torn += any(folder.glob("*.partial"))
            resumed, whole = (
                stored_sweep(f"{name}/{x}", engine, epochs, call) for x in ("killed", "whole")
            )
        same = resumed.history.identical(whole.history) and all(
            jax.tree.all(jax.tree.map(np.array_equal, resumed.run(c, s), whole.run(c, s)))
            for c in whole.configs
            for s in whole.seeds
        )
        timing.print_row([call, engine, killed, torn, same])


def ctrl_c() -> None:
    """The time from Ctrl-C until the process has saved its work and ended."""
    timing.print_header("Engine", "Slowest of 3 exits")
    for engine in ("lanes", "xla"):
        waits = []
        for _ in range(3):
            with (
                tempfile.TemporaryDirectory() as name,
                start_stored_sweep(pathlib.Path(name), engine, 5000) as process,
            ):
                time.sleep(random.uniform(0, 1))
                process.send_signal(signal.SIGINT)
                waits.append(timing.timed(process.wait)[0])
        timing.print_row([engine, timing.show_time(max(waits))])


def main() -> None:
    parts: dict[str, Any] = {
        part.__name__: part for part in (store, scaling, python, kills, ctrl_c)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(parts)}")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    match options.child:
        case ["scalar", runs, steps]:
            scalar_runs(int(runs), int(steps))
        case [kind, folder, engine, epochs, call]:
            signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
            if kind == "hurried":  # Save ten times a second, so that 20 kills take little time.
                tiles._SEGMENT_SECONDS = tiles._CHECKPOINT_SECONDS = writer._FLUSH_SECONDS = 0.1
                tiles._CHECKPOINT_BYTES_PER_SECOND = writer._WRITING_SHARE = float("inf")
            stored_sweep(folder, engine, int(epochs), call)
        case _:
            timing.print_machine()
            for name in options.names or parts:
                parts[name]()


if __name__ == "__main__":
    main()
