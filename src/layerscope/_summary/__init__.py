"""Turns a tensor into a small, mergeable summary."""
