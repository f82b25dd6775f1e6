"""Trains the models and scores them: `./dev.sh evidence`."""
