"""Reading and checking stored datasets, and choosing the columns that a model learns from."""
