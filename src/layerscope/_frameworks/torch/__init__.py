"""Recording PyTorch models."""
