"""Ways to solve one ridge system for many targets."""
