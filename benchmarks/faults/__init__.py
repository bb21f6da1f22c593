"""Training runs with a known right diagnosis, and the score on them."""
