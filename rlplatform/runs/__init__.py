"""The run folder: attempts, checkpoints, metrics and the MLflow mirror."""
