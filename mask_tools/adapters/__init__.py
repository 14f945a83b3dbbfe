"""One adapter a file: each makes one change to an env."""
