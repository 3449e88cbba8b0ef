"""Reads files and DataFrames as blocks of cells."""
