import pyarrow as pa
import pytest

from layerscope._util.arrow import values_of


@pytest.mark.parametrize(("type", "dtype"), [(pa.int64(), "int64"), (pa.bool_(), "uint8")])
def test_a_column_with_no_chunks_has_no_values(type, dtype):
    values = values_of(pa.Table.from_batches([], pa.schema({"a": type})), "a")
    assert (values.shape, values.dtype) == ((0,), dtype)
