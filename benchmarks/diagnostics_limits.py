"""Time and peak memory of the gradient diagnostics on large models, each in a fresh process.

python -m benchmarks.diagnostics_limits [check | noise]
"""

import argparse
import resource
import subprocess
import sys
import time

import numpy as np

import jaxsgd as sg


def network(rows, hidden):
    """A classifier of 784 random features into 10 classes."""
    rng = np.random.default_rng(0)
    x, y = rng.random((rows, 784), np.float32), rng.integers(10, size=rows)
    return sg.problems.mlp_classifier(x, y, hidden=hidden, validation=0)


CASES = {
    "check": ("check_gradient, 784-1024-256-10", sg.check_gradient, 1000, (1024, 256)),
    "noise": ("gradient_noise, 784-256-10", sg.diagnostics.gradient_noise, 60_000, 256),
}


def measure(case):
    title, diagnostic, rows, hidden = CASES[case]
    problem = network(rows, hidden)
    start = time.perf_counter()
    report = diagnostic(problem)
    seconds = time.perf_counter() - start
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(f"{title}, {rows} rows: {seconds:.1f} s with compilation, peak RSS {peak / 1e9:.2f} GB")
    print(report, end="\n\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", choices=CASES)
    if chosen := parser.parse_args().case:
        measure(chosen)
    else:
        for case in CASES:
            subprocess.run([sys.executable, __file__, case], check=True)
