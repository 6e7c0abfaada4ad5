"""Engines run a traced function of one run over a tile of seeds and configurations."""
