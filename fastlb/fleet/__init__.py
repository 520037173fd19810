"""Workers and their state."""
