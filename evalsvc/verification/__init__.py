"""Checks that a stored run is true."""
