"""Pictures and statistics of finished work."""
