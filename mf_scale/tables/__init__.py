"""Reads tables with one row per agent and step, as transitions or as populations to act on."""
