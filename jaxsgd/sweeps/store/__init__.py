"""A folder that keeps a sweep's results and checkpoints. `docs/stores.md` gives the format."""
