"""Results as frames and figures, and an agent to ask about one's own states."""
