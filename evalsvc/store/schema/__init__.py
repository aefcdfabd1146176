"""The store's tables, and their SQL."""
