"""Speed and size targets. Run one with ``python -m benchmarks.NAME``, or all with make bench."""
