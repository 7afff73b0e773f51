"""Estimates, the leaderboard and comparisons, as typed values. The task is the unit throughout."""
