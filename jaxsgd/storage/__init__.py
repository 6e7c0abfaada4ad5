"""The table of a sweep's runs, and the folder that keeps it. `docs/stores.md` has the format."""
