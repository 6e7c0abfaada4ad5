"""Sweeps against hand-written Optax: `python -m benchmarks.sweeps`.

The peer is the faster, on each workload, of `jit(vmap(vmap(scan)))` and a Python loop over one
`jit(scan)`. Warm is a later call, until the results are on the host. Cold is the first call in a
new process, after imports and with no compilation cache.
"""

import argparse
import dataclasses
import functools
import importlib
import json
import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks import peers, timing, workloads
from benchmarks.workloads import Workload
from jaxsgd.engines import hardware

PEERS = {"vmap": peers.vmapped, "loop": peers.looped}
OTHERS = {
    "shard_map": peers.sharded,
    "jitted step": peers.stepped,
    "scikit-learn": peers.scikit_learn,
}
_SAMPLED_RATES = 2  # The slowest contestants run one seed at this many rates, scaled up.


def ours(work: Workload, engine: str) -> peers.Contestant:
    def contestant() -> tuple[Any, Any]:
        result = work.sweep(engine=engine)
        return None, result.history.train_loss.values[:, :, 1:].swapaxes(0, 1)

    return contestant


def prepare(name: str, work: Workload) -> peers.Contestant:
    return (PEERS | OTHERS)[name](work) if name in PEERS | OTHERS else ours(work, name)


def load(name: str, scale: int) -> Workload:
    work = workloads.ALL[name]()
    return dataclasses.replace(work, epochs=work.epochs * scale)


def require_same_loss(label: str, losses: np.ndarray, expected: np.ndarray) -> None:
    """The seeds differ, so the last epoch's mean loss agrees only up to its sampling error."""
    a, b = (np.log(x[:, :, -1]).mean(axis=1) for x in (losses, expected))
    error = np.sqrt(a.var(ddof=1) / len(a) + b.var(ddof=1) / len(b))
    if not abs(a.mean() - b.mean()) <= 5 * error:
        raise AssertionError(f"{label} ends at {np.exp(a.mean())}, the peer at {np.exp(b.mean())}.")


def warm(name: str, work: Workload, labels: list[str], rounds: int) -> dict[str, list[float]]:
    contestants = {label: prepare(label, work) for label in labels}
    losses = {label: jax.device_get(run())[1] for label, run in contestants.items()}
    for label in contestants:
        require_same_loss(f"{name} on {label}", losses[label], losses[labels[0]])
    return tournament({x: lambda f=f: timing.timed(f)[0] for x, f in contestants.items()}, rounds)


def tournament(timers: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Alternate the contestants. A peer that takes twice as long as the other drops out."""
    first = timing.alternate(timers, 1)
    limit = 2 * min(first[label][0] for label in PEERS.keys() & first.keys())
    rest = {x: f for x, f in reversed(timers.items()) if x not in PEERS or first[x][0] < limit}
    return {x: first[x] + times for x, times in timing.alternate(rest, rounds - 1).items()}


def in_process(name: str, label: str, scale: int) -> None:
    """Print the seconds of a first and a second call."""
    if label == "shard_map":
        jax.config.update("jax_num_cpu_devices", hardware.cores())
    jax.config.update("jax_enable_compilation_cache", False)
    for module in ("xarray", "jaxsgd.engines.lanes.engine"):  # jaxsgd imports these on first use.
        importlib.import_module(module)
    whole = work = load(name, scale)
    if label in ("jitted step", "scikit-learn"):
        work = dataclasses.replace(whole, seeds=1, rates=whole.rates[:_SAMPLED_RATES])
    share = work.seeds * len(work.rates) / (whole.seeds * len(whole.rates))
    jax.devices()
    contestant = prepare(label, work)
    calls = 3 if label in OTHERS else 1
    print(json.dumps([timing.first_call(contestant) / share for _ in range(calls)]))


def first_call(name: str, label: str, scale: int) -> float:
    return timing.in_new_process("sweeps", name, "--child", label, "--scale", scale)[0]


def speed_ups(times: dict[str, list[float]], engines: list[str]) -> list[Any]:
    peer = min(PEERS.keys() & times.keys(), key=lambda label: statistics.median(times[label]))
    ratios = [timing.ratio(times[peer], times[engine]) for engine in engines]
    return [f"{timing.show_time(times[peer])} ({peer})", *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"workloads, of {', '.join(workloads.ALL)}")
    parser.add_argument("--scale", type=int, default=1, help="make each run this many times longer")
    parser.add_argument("--rounds", type=int, default=7, help="warm timings of each contestant")
    parser.add_argument("--cold-rounds", type=int, default=3, help="0 leaves out the cold timings")
    parser.add_argument("--peers", nargs="+", default=list(PEERS), choices=PEERS, help="to try")
    parser.add_argument("--no-others", action="store_true", help="time only the peers and jaxsgd")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        in_process(options.names[0], options.child, options.scale)
        return

    timing.print_machine()
    names, on_cpu = options.names or list(workloads.ALL), jax.default_backend() == "cpu"
    engines = ["auto", "xla", "lanes"] if on_cpu else ["auto"]
    cold_engines = engines[:2] if options.cold_rounds else []
    cold_names = (
        ["Cold peer", *(f"Cold {engine}" for engine in cold_engines)] if cold_engines else []
    )
    timing.print_header("Workload", "Warm peer", *(f"Warm {e}" for e in engines), *cold_names)
    rows, peer_times = {}, {}
    for name in names:
        times = warm(name, load(name, options.scale), [*options.peers, *engines], options.rounds)
        rows[name] = speed_ups(times, engines)
        peer_times[name] = min(statistics.median(times[x]) for x in PEERS.keys() & times.keys())
        if cold_engines:
            calls = {
                x: functools.partial(first_call, name, x, options.scale)
                for x in [*options.peers, *cold_engines]
            }
            rows[name] += speed_ups(tournament(calls, options.cold_rounds), cold_engines)
        timing.print_row([name, *rows[name]])
    for title, members in (("small set", workloads.SMALL), ("held out", workloads.HELD_OUT)):
        if members.keys() <= rows.keys():
            columns = zip(*(rows[name] for name in members), strict=True)
            means = [
                statistics.geometric_mean(x) if isinstance(x[0], float) else "" for x in columns
            ]
            timing.print_row([f"**{title}**, geometric mean", *means])

    if on_cpu and not options.no_others:
        timing.print_header("Warm, to the peer", *OTHERS)
        for name in (name for name in names if name not in workloads.HELD_OUT):
            calls = [
                timing.in_new_process("sweeps", name, "--child", label, "--scale", options.scale)
                for label in OTHERS
            ]
            timing.print_row(
                [name, *(f"{peer_times[name] / statistics.median(x[1:]):.2g}" for x in calls)]
            )


if __name__ == "__main__":
    main()
