"""Containers for what users log, and the checks on it."""
