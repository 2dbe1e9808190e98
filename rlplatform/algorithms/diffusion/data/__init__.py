"""From annotated videos to windows of steps, and the features at their ends."""
