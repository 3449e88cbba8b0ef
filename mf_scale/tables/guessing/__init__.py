"""The rules that guess how a table is written. Users rely on them, but no more should be added."""
