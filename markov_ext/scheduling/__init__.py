"""Step policies that the executor loads on first use: locks, rate limits and up-to-date checks."""
