"""Checks random programs on the lane compiler against XLA, and prints how many agree.

    python benchmarks/fuzz_lanes.py 1000

The seeds take turns to train a random model, run random nested loops over integer arrays, and
differentiate a random convolution and a random pooling.
"""

import argparse
import functools
import sys
import traceback
from pathlib import Path

import jax

from jaxsgd.engines.lanes.mode import WIDTHS

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.engines.lanes import programs, test_windows

KINDS = {
    "models": programs.check_model,
    "loops": programs.check_tangle,
    "convolutions": functools.partial(test_windows.check_lanes, test_windows.random_convolution),
    "pooling": functools.partial(test_windows.check_lanes, test_windows.random_pooling),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("count", type=int, help="how many programs to run")
    parser.add_argument("--first", type=int, default=0, help="the first program's seed")
    parser.add_argument("--only", choices=KINDS, help="run one kind of program")
    options = parser.parse_args()

    failed = []
    for seed in range(options.first, options.first + options.count):
        kind = options.only or list(KINDS)[seed % len(KINDS)]
        try:
            with jax.enable_x64(seed // len(KINDS) % 2 == 1):
                KINDS[kind](seed, WIDTHS[seed % len(WIDTHS)])
        except Exception:
            failed.append(seed)
            print(f"seed {seed} ({kind}):\n{traceback.format_exc(limit=-2)}", flush=True)
        if seed % 50 == 49:
            jax.clear_caches()  # Each compiled program holds memory mappings, and they run out.
    print(f"{options.count - len(failed)} of {options.count} programs agree with XLA")
    if failed:
        print("failed seeds:", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
