"""Checks random programs on the lane compiler against XLA, and prints how many agree.

    python benchmarks/fuzz_lanes.py 1000

Even seeds train a random model, and odd seeds run random nested loops over integer arrays.
"""

import argparse
import sys
import traceback
from pathlib import Path

import jax

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.engines.lanes import programs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("count", type=int, help="how many programs to run")
    parser.add_argument("--first", type=int, default=0, help="the first program's seed")
    parser.add_argument("--only", choices=["models", "loops"], help="run one kind of program")
    options = parser.parse_args()

    failed = []
    for seed in range(options.first, options.first + options.count):
        kind, width = options.only or ("models", "loops")[seed % 2], (4, 8, 16, 32, 64)[seed % 5]
        check = programs.check_model if kind == "models" else programs.check_tangle
        try:
            with jax.enable_x64(seed // 2 % 2 == 1):
                check(seed, width)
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
