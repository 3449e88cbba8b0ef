"""The estimators, the Bellman loop, tuning and saved models."""
