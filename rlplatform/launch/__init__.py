"""Starting, continuing and evaluating one run."""
