"""Monte Carlo tree search over a learned model, for the evaluator and the trainer. NumPy only."""
