"""Which rows go through the model together, and the loaders that follow that plan."""
