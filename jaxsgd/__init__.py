"""Stochastic optimization in JAX."""
