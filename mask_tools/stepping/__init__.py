"""Makes envs, steps them together, and gives their transitions."""
