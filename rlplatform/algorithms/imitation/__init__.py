"""Imitation: policies that learn chunks of actions from demonstrations, with no reward."""
