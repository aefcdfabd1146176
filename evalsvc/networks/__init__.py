"""Torch networks, built from a description."""
