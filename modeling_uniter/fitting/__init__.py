"""What is fitted outside the training loop."""
