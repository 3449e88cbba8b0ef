"""From the agents of each population to a few numbers that summarise it."""
