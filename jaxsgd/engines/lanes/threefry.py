"""JAX's default random generator. A key is held as one uint64, so it indexes like any array."""

import numpy as np

from jaxsgd.engines.lanes.expr import Expr

KEY = np.dtype(np.uint64)
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def join(high: Expr, low: Expr) -> Expr:
    return high.astype(KEY) << 32 | low.astype(KEY)


def halves(word: Expr) -> tuple[Expr, Expr]:
    word = word.astype(KEY)
    return (word >> 32).astype(np.uint32), word.astype(np.uint32)


def threefry(key: tuple[Expr, Expr], counter: tuple[Expr, Expr]) -> tuple[Expr, Expr]:
    """The Threefry-2x32 block cipher, with 20 rounds."""
    keys = (*key, key[0] ^ key[1] ^ 0x1BD11BDA)
    x, y = counter[0] + keys[0], counter[1] + keys[1]
    for n in range(1, 6):
        for rotation in _ROTATIONS[(n - 1) % 2]:
            x = x + y
            y = (y << rotation | y >> (32 - rotation)) ^ x
        x, y = x + keys[n % 3], y + (keys[(n + 1) % 3] + n)
    return x, y
