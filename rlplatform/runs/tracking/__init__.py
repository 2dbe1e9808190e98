"""Copies of runs in trackers: MLflow, Weights & Biases and TensorBoard."""
