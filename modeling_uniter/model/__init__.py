"""The network. These files travel inside checkpoints, so they import only torch, transformers and siblings."""
