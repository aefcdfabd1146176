"""evalsvc inside other libraries' training loops."""
