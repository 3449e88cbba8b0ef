"""The state-space model, and the rows that it describes. Start at `state_space`."""
