"""Saved files: their format, its migrations, and checkpoints."""
