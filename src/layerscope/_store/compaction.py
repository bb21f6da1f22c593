"""Replaces neighbouring segments by one."""

import errno
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing

import pyarrow as pa

from layerscope._errors import StorageError
from layerscope._store import parquet, segments
from layerscope._store.folder import Folder
from layerscope._store.merge import merge_sorted
from layerscope._store.planning import Written
from layerscope._store.thinning import thin

# Rows held of all inputs together. A round of the merge moves about as many.
_HELD_ROWS = 16_384


def rewrite(folder: Folder, files: Sequence[Written], stride: int) -> Written:
    """Write the successor of ``files``. The caller deletes them."""
    segment = segments.joined([file.segment for file in files], stride)
    result = Written(segment, rows=0, size=0)
    labels = parquet.SORT_LABELS[segment.table]
    with ExitStack() as stack:
        sink = stack.enter_context(folder.create(segment.name, durable=True))
        batch_rows = _HELD_ROWS // len(files)
        inputs = [stack.enter_context(closing(_read(folder, f, batch_rows))) for f in files]
        with parquet.open_writer(sink, segment.table, lasting=True) as writer:
            pending: list[pa.RecordBatch] = []
            enough = parquet.ROW_GROUP_ROWS - _HELD_ROWS // 2
            for batch in merge_sorted(inputs, labels, enough):
                if stride > 1:
                    batch, extremes, protected = thin(batch, stride)
                    result.extremes += extremes
                    result.protected += protected
                result.rows += len(batch)
                pending.append(batch)
                del batch
                if sum(map(len, pending)) >= enough:
                    writer.write_table(pa.Table.from_batches(pending).combine_chunks())
                    pending.clear()
            if pending:
                writer.write_table(pa.Table.from_batches(pending).combine_chunks())
        result.size = sink.tell()
    return result


def _read(folder: Folder, file: Written, rows: int) -> Generator[pa.RecordBatch, None, None]:
    if (held := file.held) is not None:
        yield held
        return
    try:
        with folder.open(file.segment.name) as source:
            reader = parquet.open_reader(source, file.segment.table, buffer_size=1 << 12)
            found = 0
            for group in range(reader.num_row_groups):
                for batch in reader.iter_batches(rows, [group], use_threads=False):
                    found += len(batch)
                    yield batch
            if found != file.rows:
                raise ValueError(f"it has {found} rows, not {file.rows}")
    except parquet.READ_ERRORS as error:
        if isinstance(error, MemoryError | StorageError):
            raise
        if getattr(error, "errno", 0) not in _LASTING:
            raise
        # Merges go around it from now on, and readers get what is left of it.
        file.damaged = True
        raise StorageError(f"{folder.path}/{file.segment.name} is damaged: {error}") from error


# Other system errors, such as too many open files, say nothing about the file.
_LASTING = (0, None, errno.ENOENT)
