"""`UniterTrainer`, and the steps from tables and a starting checkpoint to a trained one."""
