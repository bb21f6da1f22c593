"""The three tables of a run, as the recorder hands them over.

The writer adds ``attempt`` and ``rank`` to each.
"""

from typing import Literal

import pyarrow as pa

from layerscope._summary.schema import LABEL, SUMMARY_SCHEMA

TableName = Literal["stats", "scalars", "events"]

# `source` is "user" for what was logged, and "recorder" for facts about the step itself.
SCALAR_SCHEMA = pa.schema(
    [("step", pa.int64()), ("source", LABEL), ("name", LABEL), ("value", pa.float64())]
)

# `data` is a JSON object whose keys depend on `type`.
EVENT_SCHEMA = pa.schema([("step", pa.int64()), ("type", LABEL), ("data", pa.string())])

SCHEMAS: dict[TableName, pa.Schema] = {
    "stats": SUMMARY_SCHEMA,
    "scalars": SCALAR_SCHEMA,
    "events": EVENT_SCHEMA,
}
