"""Other people's simulators, each set up as a steering problem with a family of simple rules."""
