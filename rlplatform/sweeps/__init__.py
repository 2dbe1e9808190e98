"""Sweeps: which runs to try, how far to take each, and which was best."""
