"""What a search needs of an env: positions to play on from, and the proof that it cannot peek."""
