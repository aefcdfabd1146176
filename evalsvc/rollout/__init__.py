"""Plays episodes on local processes or a cluster. Never imports torch."""
