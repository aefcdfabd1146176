"""An evaluation in three steps: prepare, play and record."""
