"""Feature maps: the functions of an agent that are averaged over a population."""
