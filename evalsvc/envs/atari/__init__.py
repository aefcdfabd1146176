"""Atari games, played straight on the emulator."""
