"""The Arrow schema of a summary row, the kinds of tensor, and the sizes of the samples."""

import pyarrow as pa

KINDS = (
    "weight",
    "buffer",
    "grad",
    "update",
    "input",
    "activation",
    "activation_grad",
    "input_grad",
    "optimizer_state",
    "custom",
)

# Calls of a layer from this index on share one row, so a long loop cannot flood the store.
LAST_CALL = 7
# Until their rows are joined, a replica's calls are numbered from its own multiple of this.
CALLS_PER_REPLICA = 1 << 32

LABEL = pa.dictionary(pa.int32(), pa.string())

SUMMARY_SCHEMA = pa.schema(
    [
        ("step", pa.int64()),
        ("kind", LABEL),
        ("name", LABEL),
        ("layer", LABEL),
        ("call", pa.int32()),
        ("count", pa.int64()),
        # These six cover the finite elements, and are NaN where there are none (norm is 0).
        ("mean", pa.float64()),
        ("std", pa.float64()),
        ("min", pa.float64()),
        ("max", pa.float64()),
        ("abs_mean", pa.float64()),
        ("norm", pa.float64()),
        ("zeros", pa.int64()),
        ("nans", pa.int64()),
        ("infs", pa.int64()),
        ("dtype", LABEL),
        # Position among the step's rows, in the order in which they were observed.
        ("order", pa.int32()),
        # How many calls the row covers: more than one only at LAST_CALL.
        ("calls", pa.int32()),
        # Whether the columns from `mean` to `infs` are scaled up from a sample.
        ("estimated", pa.bool_()),
        # Elements behind `histogram` and `pinned`; less than `count` means a sample.
        ("sample", pa.int64()),
        # Sampled elements within 1% of the range from `min` or `max`. Activations only, else 0.
        ("pinned", pa.int32()),
        # Units (features or channels) looked at; 0 where the tensor has none.
        ("units", pa.int32()),
        # Of those, the ones that were all zero in this call ...
        ("idle_units", pa.int32()),
        # ... and the ones that were all zero in each of the last DEAD_AFTER recorded calls.
        ("dead_units", pa.int32()),
        ("histogram", pa.binary()),
        # Which of how many parts of the tensor the row covers. One part is a whole replica.
        ("part", pa.int32()),
        ("parts", pa.int32()),
    ]
)

DEAD_AFTER = 16
# A tensor of up to WHOLE elements is binned whole; a larger one through SAMPLE of them.
WHOLE = 2048
SAMPLE = 1024
MOST_UNITS = 256
