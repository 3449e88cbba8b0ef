"""Finding the compilers that the backends need, and checking what they build."""
