"""Network parts that belong to no one algorithm."""
