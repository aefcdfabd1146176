"""Grids of algorithms, games and seeds."""

from evalsvc_trainer.study.run import study

__all__ = ["study"]
