"""Turns the cells of one column into numbers."""
