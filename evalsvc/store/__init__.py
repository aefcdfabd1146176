"""DuckDB, kept models and evidence files."""
