"""Region stores, tables of examples and batching."""
