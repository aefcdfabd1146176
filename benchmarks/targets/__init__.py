"""The table of targets in docs/performance.md."""
