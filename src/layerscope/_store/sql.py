"""SQL over a run's tables, through DuckDB."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import duckdb
import pyarrow as pa

from layerscope._errors import LayerscopeError, LayerscopeWarning, UsageError
from layerscope._store.reader import RunReader
from layerscope._store.tables import SCHEMAS, TableName

if TYPE_CHECKING:
    import pandas as pd

_OFFLINE: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "enable_external_access": False,
    "python_enable_replacements": False,
}
_UNMERGED: dict[str, TableName] = {"rank_stats": "stats", "rank_scalars": "scalars"}


class _Stream:
    """Starts a scan each time that a query reads the table, so that a self-join works."""

    def __init__(self, reader: RunReader, table: TableName, merged: bool) -> None:
        self._reader = reader
        self._table = table
        self._merged = merged
        # DuckDB passes on only the text of what a stream raises.
        self.failure: Exception | None = None
        self._schema = pa.schema(
            (field.name, pa.string() if pa.types.is_dictionary(field.type) else field.type)
            for field in reader.schema(table, merged=merged)
        )

    def _batches(self) -> Iterator[pa.RecordBatch]:
        columns = self._schema.names
        try:
            for batch in self._reader.batches(self._table, columns=columns, merged=self._merged):
                yield batch.cast(self._schema)
        except (LayerscopeError, LayerscopeWarning, MemoryError, OSError) as error:
            self.failure = error
            raise

    def __arrow_c_schema__(self) -> object:
        return self._schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        stream = pa.RecordBatchReader.from_batches(self._schema, self._batches())
        return stream.__arrow_c_stream__(requested_schema)


def run_query(reader: RunReader, query: str) -> "pd.DataFrame":
    if not isinstance(query, str) or not query.strip():
        raise UsageError(f"The query must be SQL text, such as 'FROM stats'; got {query!r:.80}.")
    streams: dict[str, _Stream] = {table: _Stream(reader, table, merged=True) for table in SCHEMAS}
    streams |= {name: _Stream(reader, table, merged=False) for name, table in _UNMERGED.items()}
    with duckdb.connect(config=_OFFLINE) as connection:
        for name, stream in streams.items():
            connection.register(name, stream)
        try:
            return connection.execute(query).df()
        except duckdb.Error as error:
            failure = next((s.failure for s in streams.values() if s.failure), None)
            raise failure or UsageError(f"{error}\nThe tables are {', '.join(streams)}.") from None
