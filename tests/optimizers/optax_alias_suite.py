"""Runs the tests that Optax ships for its own optimizers against ours.

Usage: python tests/optimizers/optax_alias_suite.py

They take too long for every run of pytest. The explicit-dtype cases are left out: they ask for
accumulators narrower than float32, through arguments that jaxsgd does not have.
"""

import sys
import types
import unittest

FAMILIES = ("sgd", "adagrad", "rmsprop", "adam", "adamw")


def main():
    from optax._src import alias_test

    from jaxsgd import optimizers

    # Optax's tests look each factory up in this global. It holds only ours, so none can fall back.
    alias_test.alias = types.SimpleNamespace(**{n: getattr(optimizers, n) for n in FAMILIES})
    cases = [
        case
        for case in unittest.defaultTestLoader.loadTestsFromTestCase(alias_test.AliasTest)
        if any(f"opt_name='{name}'" in case.id() for name in FAMILIES)
        and "test_explicit_dtype" not in case.id()
    ]
    if not cases:
        sys.exit("No test matched: this release of Optax names its cases differently.")
    result = unittest.TextTestRunner().run(unittest.TestSuite(cases))
    sys.exit(not result.wasSuccessful())


if __name__ == "__main__":
    main()
