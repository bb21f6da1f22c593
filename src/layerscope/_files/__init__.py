"""Reads and writes other programs' tensor files, and loads their weights into models.

Every format opens as a `TensorSource`, a lazy mapping of names to NumPy arrays. A framework is
imported only for a format that needs it, and no code in a file is ever run.

    formats.py      `FORMATS`, the one table of formats, their detection by content, and shards
    read_write.py   reads, writes and converts by path; finds the file in a model's folder
    source.py       `TensorSource`, the base class of every reader
    checks.py       refuses damaged files and impossible sizes
    raw.py          a reader for tensors that lie in a file as plain bytes
    selection.py    chooses among tensors and unread entries by patterns
    leaves.py       opens containers, models and other objects, down to their leaves
    in_memory.py    models and nested mappings as a `TensorSource`
    numpy_files.py, safetensors_files.py, tensorflow_files.py, keras_files.py
    keras_names.py  names the datasets of a Keras file
    own_files/      matches a model with a file that its own framework wrote
    streamed.py     a reader for tensors that are decoded in pieces; cursor.py reads their headers
    orbax_files.py, msgpack_files.py, onnx_files/, gguf_files.py with gguf_names.py
    exports.py      pairs an exported file with the model that it was made from
    float4.py       unpacks values of under a byte
    pytorch/        all of PyTorch's formats, read through one unpickler
    warm_start/     copies a source's tensors into a model

To add a file format:

1. Write ``<name>_files.py`` with a function from a path to a `TensorSource`. If the tensors are
   plain bytes, return a `RawSource`, as ``safetensors_files.py`` does. Otherwise subclass
   `TensorSource` and define ``_read``. Pass each shape that the file claims through
   `checked_info`. A writer, which takes a source and a path, is optional.
   Account for every byte and entry. What is known to hold no tensor goes into ``skipped``. What
   may hold one goes into ``unread``, with a reason such as "its dtype F4 is unknown", and the rest
   of the file stays readable.
2. Add a row to `FORMATS`. ``load``, ``save``, ``compare``, ``warm_start`` and ``convert`` then all
   know the format. If ``_OTHER_FILES`` beside it refuses the format by name, delete that entry.
   If a model's folder holds such a file under a usual name, add that to ``_MAIN_FILES`` in
   ``read_write.py``.
3. Test it in ``tests/files``, with a row for ``properties.py`` there. Add it to the table of
   formats in ``docs/files.md``, and to the lists in the docstrings of ``_api/files.py`` and
   ``_cli/convert.py``.
"""
