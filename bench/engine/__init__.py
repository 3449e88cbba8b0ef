"""Regression on plain rows, classifying sets, and two-sample tests, beside their peers."""
