"""A trained policy: its files, and acting with it."""
