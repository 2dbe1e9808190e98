"""Comparing finished runs: statistics, figures and a report."""
