"""Trains the DQN family. Installs as `evalsvc_trainer`."""
