"""The figures that change a kernel's speed on some processor, and never its meaning."""

from typing import NamedTuple


class Tuning(NamedTuple):
    """The defaults were fitted on Zen 5. Counts of cycles are for whole registers of any size."""

    # LLVM's level. No IR passes run, since the emitter folds, shares and hoists by itself.
    codegen_level: int = 2

    # Register tiles. Each cycle the core starts so many operations and so many loads, and an
    # accumulator is ready again after a latency.
    operations_per_cycle: float = 2
    loads_per_cycle: float = 2
    accumulator_latency: float = 4
    # Cycles charged to each pass of a reduction's loop, and to each load in it. They break ties
    # in favour of large, square tiles.
    loop_cycles: float = 0.5
    load_cycles: float = 0.1
    # The most accumulators in a tile: of a product of two arrays, and of any other reduction.
    # Compile time grows with them.
    product_tile: int = 24
    reduction_tile: int = 8
    # A tile whose operands outgrow so many bytes waits for them to come from the level 2 cache.
    panel_bytes: int = 2**16
    l2_bytes_per_cycle: float = 28
    # A tile with at least this many terms, over all its accumulators, is a function of its own.
    outlined_terms: int = 256

    # The cycles to put one piece into a vector, to copy a vector, and for a round of shuffles.
    piece_cycles: float = 0.7
    copy_cycles: float = 3
    shuffle_cycles: float = 0.5
    # Longer code for more speed is only for nests that are inside at least so many loops.
    hot_depth: int = 1
    # A chain of more operations than this stalls the core, unless several are interleaved.
    long_chain: int = 24

    # The cycles of a nest that repay one more thread.
    piece_of_work: float = 1600
    # Each further thread of a block does this share of what it would do on a block of its own, and
    # each doubling of the threads adds some seconds of waiting to an operation.
    helper_speed: float = 0.6
    waiting_seconds: float = 6e-8

    # A stride that is a multiple of so many bytes is padded, to spread rows over the cache's sets.
    conflict_stride: int = 1024

    # The model of a block's time, by which its layout and the engine are chosen. These are the
    # seconds for a register of multiply-adds and of other elements, for the start of an operation,
    # and for a byte of the batch, which the lanes of a seed share.
    product_seconds: float = 1.53e-10
    element_seconds: float = 1.43e-10
    equation_seconds: float = 1.24e-9
    batch_seconds: float = 3.9e-11
    # Both kinds of work slow down as a block's memory grows: by a share for each doubling beyond
    # a multiple of the level 2 cache. Products reuse what they load, so they notice it much later.
    product_slowdown: tuple[float, float] = 0.85, 30
    element_slowdown: tuple[float, float] = 0.21, 0.15
    # Each further part of a batch takes this long for each register of the run's state.
    part_seconds: float = 3.5e-10
    # Each further index in a vector adds this share to a convolutional net, for its edges.
    narrow: float = 0.01
    # A tiny step waits on its own results, so a block several registers wide costs it little more.
    step_latency: float = 2.6e-8
    registers_wide: int = 4
    wide: float = 0.03
    # Lanes that mix seeds gather their own batches, at so many bytes per second, and load more.
    gather_speed: float = 3e10
    gather_latency: float = 1.5e-9
    mixed_seeds: float = 1.2
    # The rows of a part. A dense layer needs a few for its register tile; a convolution does not.
    fewest_rows: int = 4
    most_rows: int = 256
