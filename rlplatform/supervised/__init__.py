"""Data-parallel training on fixed examples, for every experiment that has them."""
