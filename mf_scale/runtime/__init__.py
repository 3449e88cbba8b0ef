"""Devices, memory, option checks and progress, which every other package uses."""
