"""The public verbs, and the choice of framework."""
