"""The output folder, checkpoints, weights, and writes that happen whole or not at all."""
