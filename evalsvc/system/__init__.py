"""Failures, files, the user's code and child processes."""
