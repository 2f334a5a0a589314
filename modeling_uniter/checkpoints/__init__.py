"""Loading and starting models, adapters, cards and publishing."""
