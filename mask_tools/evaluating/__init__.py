"""Plays a trained agent through its own `act`, and sums up the episodes."""
