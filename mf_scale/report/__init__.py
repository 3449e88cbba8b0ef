"""The comparison of a model with simpler policies, with its plots and its web page."""
