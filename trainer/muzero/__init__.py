"""MuZero: learns a model of the game, and improves its policy by searching that model."""
