"""Compares two collections of named tensors, reading each tensor a block at a time.

A block is cut into chunks of 4,096 elements. Each chunk gives one row of sums and maxima, the rows
are combined into a tensor's metrics, and a tolerance turns those into a verdict.

    engine.py       the entry point: measures each pair, and makes the table
    pairs.py        which tensor, or plain number, is compared with which
    metrics.py      cosine, relative error, worst elements and so on, from the chunks' rows
    chunks.py       the chunks' rows, in NumPy or through the kernel
    kernel.py       the same rows from compiled code, for ordinary values
    tolerance.py    the pass rule: the user's limits, or else what rounding explains
    twins.py        looks for a failed tensor's values under another name, or transposed
"""
