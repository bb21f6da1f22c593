"""What several features need of PyTorch. Nothing here knows of recording, comparing or profiling.

structure.py              a model's layers, parameters and buffers, under their public names
trees.py                  finds and replaces the tensors in nested inputs and outputs
readings.py               recognises attention and routing among the functions that a model calls
memory.py                 the address of a tensor's elements, for the statistics kernel
raw_writes.py             finds code that may change a tensor without raising its version
packed_layers.py          the packed weights of torch.ao's quantised layers
quantised.py              the real values, shape and count of a quantised tensor
arrays.py                 tensors as NumPy arrays and back, bit for bit
restoring.py              leaves a model as it was found, after a trial run
rng_autocast.py           saves and restores random generators and autocast settings
device_streams.py         an accelerator's streams, events and pinned memory
sharding.py               the part of a DTensor or of an FSDP model that this rank holds
partitions/               the flat partitions of DeepSpeed and FSDP1, as ordinary parameters
lomo.py                   the optimizers that run the backward pass themselves, and their loss scale
internals.py              the private API of eager PyTorch
distributed_internals.py  the private API of torch.distributed
pipelining.py             the private API of torch.distributed.pipelining
"""
