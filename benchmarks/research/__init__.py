"""The models that optimizer papers train, beside the fastest hand-written JAX and PyTorch."""
