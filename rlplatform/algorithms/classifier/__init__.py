"""A classifier of camera frames, to serve as a reward."""
