"""Means, intervals and contrasts of scores."""
