"""The paper's ablations, from pre-training through fine-tuning to a table."""
