"""SQL over a run's tables, through DuckDB."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import duckdb
import pyarrow as pa

from layerscope._errors import UsageError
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
        self._schema = pa.schema(
            (field.name, pa.string() if pa.types.is_dictionary(field.type) else field.type)
            for field in reader.schema(table, merged=merged)
        )

    def _batches(self) -> Iterator[pa.RecordBatch]:
        columns = self._schema.names
        for batch in self._reader.batches(self._table, columns=columns, merged=self._merged):
            yield batch.cast(self._schema)

    def __arrow_c_schema__(self) -> object:
        return self._schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        stream = pa.RecordBatchReader.from_batches(self._schema, self._batches())
        return stream.__arrow_c_stream__(requested_schema)


def run_query(reader: RunReader, query: str) -> "pd.DataFrame":
    if not isinstance(query, str) or not query.strip():
        raise UsageError(f"The query must be SQL text, such as 'FROM stats'; got {query!r:.80}.")
    with duckdb.connect(config=_OFFLINE) as connection:
        for table in SCHEMAS:
            connection.register(table, _Stream(reader, table, merged=True))
        for name, table in _UNMERGED.items():
            connection.register(name, _Stream(reader, table, merged=False))
        try:
            return connection.execute(query).df()
        except duckdb.Error as error:
            tables = ", ".join([*SCHEMAS, *_UNMERGED])
            raise UsageError(f"{error}\nThe tables are {tables}.") from None
