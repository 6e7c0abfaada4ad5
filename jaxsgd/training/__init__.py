"""One training run: the problem, the row order, the step and the loop."""
