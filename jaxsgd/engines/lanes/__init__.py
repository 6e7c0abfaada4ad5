"""The lane engine: one compiled loop in which each SIMD lane is one run."""
