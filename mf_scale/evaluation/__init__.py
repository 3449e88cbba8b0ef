"""What a policy is worth, and whether the log can tell."""
