"""Shows the flat partitions of DeepSpeed and FSDP1 as ordinary parameters and optimizers.

Both libraries join many parameters into one flat tensor, of which each rank updates a partition.
The stretch of one parameter in that partition is a *fragment*. Each fragment gets a *stand-in*: a
plain parameter that is a view of it. Code that reads parameters and optimizers works on those
unchanged, and nothing is gathered from other ranks.

fragments.py    `Fragment`, and the table of a module's parameters that shows their stand-ins
optimizer.py    `PartitionedOptimizer`, which holds the stand-ins with their gradients and state
deepspeed.py    the private API of DeepSpeed
fsdp.py         the private API of ``FullyShardedDataParallel``
lookup.py       finds the `PartitionedOptimizer` for what a user or a trainer passes
"""
