"""Plain functions over timings and sizes: where time and memory go, and what to try."""
