"""One file for each task, their recipes, and the registry."""
