"""The adapters for --env-wrapper. Each makes one change to an env."""
