"""Trains the DQN, R2D2 and MuZero families. Installs as `evalsvc_trainer`."""
