"""The recorder: options, the step clock and the background writer."""
