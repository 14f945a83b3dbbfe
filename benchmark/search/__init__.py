"""What extras/alphazero_mask.py learns in a given CPU time, and how fast it searches."""
