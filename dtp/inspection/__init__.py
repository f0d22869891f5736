"""Looking at data, runs and results."""
