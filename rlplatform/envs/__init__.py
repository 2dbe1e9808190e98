"""Building Gymnasium environments from settings, and checking what they return."""
