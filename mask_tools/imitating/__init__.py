"""The plumbing of imitation: students, teachers, logs, and the labels that these give."""
