"""What stands between an env and a network: input layers, and the scaling of observations and rewards."""
