"""What an experiment is, and how a config names one and sets it up."""
