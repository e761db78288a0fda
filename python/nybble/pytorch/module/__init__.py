"""Transformer Engine's layers, under its paths. `_paths.py` adds the names that it exports here."""
