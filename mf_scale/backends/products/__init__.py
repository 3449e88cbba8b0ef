"""Products of a kernel matrix with vectors."""
