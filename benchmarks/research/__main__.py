"""The research set against its fastest peer: `python -m benchmarks.research [names]`.

Each peer first runs a short trial. Those within twice the time of the best then alternate with
jaxsgd on the whole workload. The first call is timed in a new process, against JAX's peers only.
"""

import argparse
import dataclasses
import importlib
import json
import statistics
from typing import Any

import jax
import numpy as np

import jaxsgd as sg
from benchmarks import peers, sweeps, timing
from benchmarks.research import architectures, held_out, models
from benchmarks.workloads import Workload
from jaxsgd.engines.cost import count_work

PEERS = {
    "vmap": peers.vmapped,
    "loop": peers.looped,
    "threads": peers.threaded,
    "steps": peers.threaded_steps,
}
SETS = {
    "convolutional": models.CONVOLUTIONAL,
    "nine sweeps": models.SWEEPS,
    "single runs": models.SINGLE,
    "more convolutional": models.MORE_CONVOLUTIONAL,
    "odd sizes": architectures.ODD,
    "held out": held_out.HELD_OUT,
}
ALL = models.ALL | architectures.ODD | held_out.HELD_OUT
_TRIAL_STEPS = 40


def prepare(name: str, label: str, work: Workload) -> peers.Contestant:
    if label == "PyTorch":
        return importlib.import_module("benchmarks.research.pytorch").contestant(name, work)
    if label in PEERS:
        return PEERS[label](work)
    if not name.startswith("one-"):
        return sweeps.ours(work, label)

    def train() -> tuple[Any, Any]:
        options = {"epochs": work.epochs, "batch_size": work.batch_size, "progress": False}
        run = sg.train(work.problem(), work.ours(float(work.rates[0])), engine=label, **options)
        return None, np.asarray(run.history["train_loss"])[None, None]

    return train


def promising(name: str, work: Workload, labels: list[str]) -> list[str]:
    """The peers that come near the best of them on a few steps."""
    is_convolutional = name.removeprefix("one-") in models.CONVOLUTIONAL | models.MORE_CONVOLUTIONAL
    steps = _TRIAL_STEPS // 10 if is_convolutional and not name.startswith("one-") else _TRIAL_STEPS
    data = jax.tree.map(lambda x: x[: steps * work.batch_size], work.data)
    rates = work.rates[:2] if is_convolutional else work.rates  # Scans are very slow on those.
    trial = dataclasses.replace(work, data=data, epochs=1, rates=rates)
    labels = [x for x in labels if x in ("loop", "steps") or not name.startswith("one-")]
    contestants = {label: prepare(name, label, trial) for label in labels}
    seconds = {label: min(times) for label, times in timing.race(contestants, 2).items()}
    close = [label for label in labels if seconds[label] < 2 * min(seconds.values())]
    return close + ["PyTorch"] * is_convolutional


def gigaflops(work: Workload) -> float:
    """Those of the products and convolutions in all its steps, at two for each multiply-add."""
    batch = jax.tree.map(lambda x: x[: work.batch_size], work.data)
    params = jax.eval_shape(work.init, jax.random.key(0))
    state = jax.eval_shape(work.theirs(1.0).init, params)
    step = jax.make_jaxpr(peers.make_step(work))(1.0, params, state, batch)
    steps = work.seeds * len(work.rates) * work.epochs * len(work.data[0]) / work.batch_size
    return 2e-9 * steps * count_work(step.jaxpr).products


def measure(
    name: str, rivals: list[str], engines: list[str], rounds: int, cold_rounds: int
) -> list[Any]:
    work = ALL[name]()
    labels = promising(name, work, rivals)
    contestants = {label: prepare(name, label, work) for label in [*labels, *engines]}
    ends = {label: np.mean(run()[1][..., -1]) for label, run in contestants.items()}
    for label, end in ends.items():  # The seeds differ, and so do PyTorch's initializers.
        np.testing.assert_allclose(end, ends[labels[0]], rtol=0.25, atol=0.1, err_msg=label)
    times = timing.race(contestants, rounds)
    of_jax = sorted(set(labels) & PEERS.keys(), key=lambda label: statistics.median(times[label]))
    peer = min(labels, key=lambda label: statistics.median(times[label]))
    row = [
        f"{timing.show_time(times[of_jax[0]])} ({of_jax[0]})",
        timing.show_time(times["PyTorch"]) if "PyTorch" in times else "",
        timing.show_time(times[engines[0]]),
        round(gigaflops(work) / statistics.median(times[engines[0]])),
        timing.ratio(times[peer], times[engines[0]]),
        *(timing.ratio(times[of_jax[0]], times[engine]) for engine in engines[1:]),
    ]
    if cold_rounds:
        calls = {
            label: lambda label=label: timing.in_new_process("research", name, "--child", label)
            for label in [*of_jax, engines[0]]
        }
        first = timing.alternate(calls, cold_rounds)
        row.append(min(timing.ratio(first[label], first[engines[0]]) for label in of_jax))
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(ALL)}")
    parser.add_argument("--peers", nargs="+", default=list(PEERS), choices=PEERS, help="to try")
    parser.add_argument("--also", nargs="*", default=[], help="engines to time beside auto")
    parser.add_argument("--rounds", type=int, default=3, help="warm timings of each contestant")
    parser.add_argument("--cold-rounds", type=int, default=1, help="0 leaves out the first calls")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        for module in ("xarray", "jaxsgd.engines.lanes.engine"):  # jaxsgd imports these late.
            importlib.import_module(module)
        jax.devices()
        (name,) = options.names
        print(json.dumps(timing.first_call(prepare(name, options.child, ALL[name]()))))
        return

    timing.print_machine()
    more = [f"{engine}, to JAX" for engine in options.also] + ["First call"] * bool(
        options.cold_rounds
    )
    timing.print_header("Workload", "Best JAX", "PyTorch", "jaxsgd", "GFLOP/s", "Speed-up", *more)
    rows = {}
    for name in options.names or ALL:
        rows[name] = measure(
            name, options.peers, ["auto", *options.also], options.rounds, options.cold_rounds
        )
        timing.print_row([name, *rows[name]])
    for title, members in SETS.items():
        if members.keys() <= rows.keys():
            columns = zip(*(rows[name][4:] for name in members), strict=True)
            means = map(statistics.geometric_mean, columns)
            timing.print_row([f"**{title}**, geometric mean", "", "", "", "", *means])


if __name__ == "__main__":
    main()
