"""Gymnasium environments: construction, spaces and rollouts."""
