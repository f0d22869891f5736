"""Readers of other formats. Each yields episodes."""
