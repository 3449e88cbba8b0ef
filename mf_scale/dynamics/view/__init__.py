"""Finds the coordinates, and checks rough dynamics in them. Start at `search`."""
