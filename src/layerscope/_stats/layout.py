"""The field numbers of the flat arrays that the compiled kernel and Python both read and write.

There are four: a summary row, the header of a page of rows, a job in a batched call, and a packed
summary.
"""

# A row is this many float64 fields. HISTOGRAM_END is an offset into the page's histograms.
(
    STEP,
    SERIES,
    CALL,
    CODE,
    COUNT,
    MEAN,
    STD,
    MIN,
    MAX,
    ABS_MEAN,
    NORM,
    ZEROS,
    NANS,
    INFS,
    ESTIMATED,
    SAMPLE,
    PINNED,
    UNITS,
    IDLE_UNITS,
    DEAD_UNITS,
    HISTOGRAM_END,
    ROW_FIELDS,
) = range(22)

# A page's header is this many int64 fields.
(
    ROWS,
    HISTOGRAMS,
    SCRATCH,
    LAUNCHER,
    WORKER,
    FILLER,
    THREADS,
    THREADED_FROM,
    HEADER_FIELDS,
) = range(9)

# A job of a batch is this many int64 fields. JOB_MEMORY is a baseline's address, or 0.
JOB_SERIES, JOB_ADDRESS, JOB_CODE, JOB_COUNT, JOB_MEMORY, JOB_FIELDS = range(6)

# A weight's update is exact up to this many elements, and sampled through this many beyond.
UPDATE_SAMPLE = 16384
# That sample lies in runs of neighbours, so that few cache lines are touched.
UPDATE_RUN = 32

# A packed summary has these fields, then a flag for each watched unit, then the sample. Offsets
# are from the centre, and halved. They and ABS_MEAN are in multiples of the unit.
(
    PACKED_MIN,
    PACKED_MAX,
    PACKED_UNIT,
    PACKED_CENTRE,
    PACKED_MEAN_OFFSET,
    PACKED_SQUARED_OFFSET,
    PACKED_ABS_MEAN,
    PACKED_COUNTS,
) = range(8)
# The counts of finite elements, zeros, NaNs and infinities, each as two digits that float32 holds.
PACKED_FIELDS = PACKED_COUNTS + 8
COUNT_BASE = 1 << 16
