"""A kernel function of populations: a view, an outer kernel and fitted coefficients."""
