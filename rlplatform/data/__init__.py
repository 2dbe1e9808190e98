"""Episodes, stored datasets and replay."""
