"""What the log covers: which populations it saw, and which actions it tried there."""
