"""What every off-policy agent needs."""
