"""Every constant that changes a kernel's speed and not its meaning."""

# Register tiles. The model: each cycle the core starts so many operations and so many loads,
# and an accumulator is ready again after a latency.
OPERATIONS_PER_CYCLE = 2
LOADS_PER_CYCLE = 2
ACCUMULATOR_LATENCY = 4
# Cycles charged to each pass of a reduction's loop, and to each load in it. They break ties
# in favour of large, square tiles.
LOOP_CYCLES = 0.5
LOAD_CYCLES = 0.1
# The most accumulators in a tile: of a product of two arrays, and of any other reduction.
# Compile time grows with them.
PRODUCT_TILE = 24
REDUCTION_TILE = 8

# A reduction of at least this many terms to a single number is split into independent chains.
LONG_REDUCTION = 32
CHAINS = 4

# A long sum of products is taken in blocks of about this many elements of its operands, unless
# that leaves fewer terms than these in a block.
BLOCK_ELEMENTS, BLOCK_TERMS = 2**12, 32

# A stride that is a multiple of this many bytes is padded, to spread rows over the cache's sets.
CONFLICT_STRIDE = 1024
ALIGNMENT = 64

# LLVM's code generation level. No IR passes run: the emitter folds, shares and hoists by itself.
CODEGEN_LEVEL = 2

# The model of a block's time, by which its layout and the engine are chosen. It works through so
# many multiply-adds and other elements per second, in vectors of so many bytes.
SPEED, SPEED_BYTES = (5.5e9, 1e10), 64
# A tiny step waits on its own results, so a block several registers wide costs it little more.
STEP_LATENCY = 5e-8
REGISTERS_WIDE = 4
# Lanes that mix seeds gather their own batches, at so many bytes per second, and load more.
GATHER_SPEED, GATHER_LATENCY = 3e10, 1.5e-9
MIXED_SEEDS = 1.2
# The factor for a block that is several registers wide and leaves the level 1 cache.
SPILLED = 1.4
L1_BYTES = 2**17
# Each doubling of a block's working set beyond the level 2 cache adds this share, up to a factor.
DOUBLING, MOST_SPILLED = 0.14, 2.0
# Each further index in a vector adds this share, for the work that cannot be packed.
NARROW = 0.02
# Each further part of a batch costs this many operations for each number in the run's state.
PART_ELEMENTS = 6
# The rows of a part. A dense layer needs a few for its register tile, and a convolution does not.
FEWEST_ROWS, MOST_ROWS = 4, 256

# A tile has as many blocks as take this long, so that Python's share is small.
TILE_SECONDS = 0.05
TILE_BYTES = 2**24
