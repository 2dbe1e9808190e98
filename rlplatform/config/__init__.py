"""Settings: their models, and the way from presets, files and overrides to a checked config."""
