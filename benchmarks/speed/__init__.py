"""UNITER beside its peer and the machine's limit."""
