"""A protocol in, a game out."""
