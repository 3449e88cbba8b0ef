"""Groups rows into steps, and joins consecutive steps into transitions."""
