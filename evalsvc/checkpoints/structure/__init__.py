"""A network from the shapes of its weights."""
