"""Index files, building, querying and galleries."""
