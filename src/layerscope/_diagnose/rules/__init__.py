"""Each rule is a function from a trace to findings, named after the kind that it finds."""
