"""A suite as tables and figures for a paper."""
