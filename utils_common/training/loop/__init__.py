"""A run from its start to its end. It is the only part that knows the Trainer."""
