"""A gate's rules, its baseline and its score test."""
