"""A sweep's first call on lanes, by depth: `python -m benchmarks.compile_time [layers ...]`."""

import argparse
import json
import time

from benchmarks import timing, workloads


def first_call(layers: int) -> tuple[float, float]:
    """Seconds by the clock and of the processor, for a narrow MLP whose training takes no time."""
    model, data = workloads.network(*[8] * layers, 3), workloads.synthetic(64, 8, 3)
    work = workloads.Workload(*model, data, 8, epochs=1, seeds=2, rates=workloads.rates(16))
    start = time.process_time()
    seconds, _ = timing.timed(lambda: work.sweep(engine="lanes"))
    return seconds, time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", type=int, nargs="*", default=[20, 60, 200])
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(first_call(options.layers[0])))
        return

    timing.print_machine()
    timing.print_header("Layers", "First call", "Processor time", "Ratio to the first row")
    first = None
    for layers in options.layers:
        # A new process has nothing in its caches.
        seconds, busy = timing.in_new_process("compile_time", "--child", layers)
        first = first or busy
        timing.print_row([layers, timing.show_time(seconds), timing.show_time(busy), busy / first])


if __name__ == "__main__":
    main()
