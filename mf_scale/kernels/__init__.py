"""The kernels, one class for each, and the ways in which users name them."""
