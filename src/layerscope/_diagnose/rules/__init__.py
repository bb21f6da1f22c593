"""Each rule is a function of a trace that yields findings. Thresholds are ratios where they can be."""
