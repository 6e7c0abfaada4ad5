"""Time every public interface: `python -m benchmarks.interfaces [names]`.

Cold is the first call at that size and warm is the median of later ones. Growth is the warm time at
ten times the size over that at the small size.
"""

import argparse
import statistics
import subprocess
import sys
from typing import Any

from benchmarks import timing
from benchmarks.interfaces import diagnostics, loops, plots, results

CASES = {
    case.__name__: case for part in (loops, diagnostics, results, plots) for case in part.CASES
}
_IMPORT = """
import time, jax, optax
start = time.perf_counter()
import jaxsgd
print(time.perf_counter() - start)
"""


def measure(case: Any, scale: int, rounds: int) -> tuple[float, list[Any]]:
    """Our warm time, and the cells for this size."""
    contestants = {name: f for name, f in zip("ab", case(scale), strict=True) if f is not None}
    cold = timing.race(contestants, 1)
    warm = timing.race(contestants, rounds if cold["a"][0] > 0.1 else 3 * rounds)
    ratios = [timing.ratio(x["b"], x["a"]) if "b" in x else "" for x in (warm, cold)]
    return statistics.median(warm["a"]), [timing.show_time(warm["a"]), *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=3, help="warm timings of each contestant")
    options = parser.parse_args()
    timing.print_machine()
    columns = "Warm", "Speed-up", "Cold speed-up"
    timing.print_header("Interface", *columns, *(f"{name}, 10×" for name in columns), "Growth")
    for name in options.names or CASES:
        (small, left), (large, right) = (measure(CASES[name], x, options.rounds) for x in (1, 10))
        title = CASES[name].__doc__.splitlines()[0].rstrip(".")
        timing.print_row([title, *left, *right, f"{large / small:.1f}"])
    if not options.names:
        waits = [float(subprocess.check_output([sys.executable, "-c", _IMPORT])) for _ in range(7)]
        print(f"\n`import jaxsgd` after JAX and Optax: {timing.show_time(waits)}")


if __name__ == "__main__":
    main()
