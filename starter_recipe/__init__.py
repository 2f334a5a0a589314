"""How the starter is made from the COCO sample. `python -m starter_recipe --help` has the command."""
