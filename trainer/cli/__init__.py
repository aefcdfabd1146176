"""Commands that evalsvc mounts through entry points."""
