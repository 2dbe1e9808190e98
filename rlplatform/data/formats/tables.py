"""Parquet and Arrow tables, as arrays."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rlplatform.data.formats.files import reading


def open_parquet(path: Path) -> pq.ParquetFile:
    """It reads a page at a time, so that even one huge row group takes little memory."""
    return pq.ParquetFile(
        path, buffer_size=2**18, pre_buffer=False, page_checksum_verification=True
    )


def read_parquet(path: Path, skip_prefix: str = "\0") -> list[dict[str, Any]]:
    with reading(path, "parquet"), open_parquet(path) as file:
        names = [name for name in file.schema_arrow.names if not name.startswith(skip_prefix)]
        return file.read(names, use_threads=False).to_pylist()


class Rows:
    """Some columns of a parquet file. Taking ranges in order reads the file once."""

    def __init__(self, path: Path, columns: Sequence[str], batch: int) -> None:
        self._path, self._columns, self._size = path, list(columns), batch
        self._batch: pa.RecordBatch | None = None
        self._first = 0  # the row that `_batch` starts with

    def take(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        while start < stop:
            with reading(self._path, "parquet"):
                batch, self._batch = self._batch, None  # After an error, it starts afresh.
                if batch is None or not self._first <= start <= self._first + len(batch):
                    batch = self._seek(start)
                while start >= self._first + len(batch):
                    self._first += len(batch)
                    batch = next(self._batches)
                self._batch = batch
            yield (part := batch.slice(start - self._first, stop - start))
            start += len(part)

    def _seek(self, row: int) -> pa.RecordBatch:
        file = open_parquet(self._path)
        groups = range(file.num_row_groups)
        starts = np.cumsum([0, *(file.metadata.row_group(each).num_rows for each in groups)])
        group = int(starts.searchsorted(row, side="right")) - 1
        self._first = int(starts[group])
        # A group at a time, as a batch that ran on into a damaged one would fail sound rows too.
        self._batches = (
            batch
            for each in groups[group:]
            for batch in file.iter_batches(self._size, [each], self._columns, use_threads=False)
        )
        return next(self._batches)


def as_array(column: pa.Array | pa.ChunkedArray) -> np.ndarray | None:
    """None unless it holds numbers, in the same shape in every row. A null number becomes NaN."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    shape = [len(column)]
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    while _is_list(column.type):
        lengths = column.value_lengths()
        if column.null_count or not len(column) or len(lengths.unique()) > 1:
            return None
        shape.append(lengths[0].as_py())
        column = column.flatten()
    if not holds_numbers(column.type) or 0 in shape[1:]:
        return None
    if column.null_count:
        column = column.cast(pa.float64(), safe=False)
    return column.to_numpy(zero_copy_only=False).reshape(shape)


def holds_numbers(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)
    while _is_list(kind):
        kind = kind.value_type
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _is_list(kind: pa.DataType) -> bool:
    types = pa.types
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
