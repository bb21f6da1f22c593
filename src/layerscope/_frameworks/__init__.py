"""All code that hooks or runs a model."""
