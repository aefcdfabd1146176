"""Signs of an agent's health."""
