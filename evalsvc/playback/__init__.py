"""A stored run read back, and its episodes played again."""
