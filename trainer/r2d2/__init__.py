"""R2D2, and NGU and Agent57, which add parts to it."""
