"""Objects of a running program: its models, its environments and its observations."""
