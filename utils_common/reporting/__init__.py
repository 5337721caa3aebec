"""What a run tells: results files, TensorBoard and the model card."""
