"""Episodes and replay."""
