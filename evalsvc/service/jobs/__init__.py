"""Evaluations and gates that the server runs in turn."""
