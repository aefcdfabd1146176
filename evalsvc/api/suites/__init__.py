"""Several algorithms, games and training seeds, evaluated together for a paper."""
