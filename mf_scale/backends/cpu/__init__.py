"""What the compiled CPU loops share."""
