"""Benchmarks. Run each as `python -m benchmarks.<name>` on an otherwise idle machine."""
