"""Jobs that several processes (ranks) share, and that can stop and resume."""
