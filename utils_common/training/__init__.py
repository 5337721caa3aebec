"""The Trainer and its parts: the loop, the run's state, checkpoints and evaluation."""
