"""Reads every kind of PyTorch file without PyTorch, and without running anything in the file.

    saved.py         files of ``torch.save``, in both layouts, and TorchScript archives
    exported.py      ``.pt2`` archives
    distributed.py   folders of ``torch.distributed.checkpoint``
    writer.py        writes with ``torch.save``
    in_memory.py     quantised and wrapped tensors in memory, in the form that their files give

The readers share these steps:

    archives.py      finds the bytes of an archive's members, also within another archive
    unpickler.py     turns a pickle into plain containers and `Unbuilt` notes of its calls
    tensors.py       recognises the calls that stand for a tensor, and checks what they claim
    decoding.py      decodes sparse and quantised tensors
    contents.py      names all that was found, and presents it as a `TensorSource`
"""
