"""The Trainer, and the runs built on it."""
