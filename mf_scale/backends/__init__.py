"""The two hot loops: feature sums over ragged populations, and lazy kernel products."""
