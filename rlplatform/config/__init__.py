"""Config models, and the code that turns presets, files and overrides into a checked config."""
