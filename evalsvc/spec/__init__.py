"""Frozen descriptions that every other part shares."""
