"""Readers for what the original release and its relatives wrote."""
