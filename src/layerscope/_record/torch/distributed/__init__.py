"""Records one rank of a distributed PyTorch job, without ever communicating with the other ranks.

Each rank writes its own rows into a shared run, and labels each row with the part of the tensor
that it covers. The reader merges the parts. So the work here is to find out, from local information
alone, which part of each tensor this rank holds.

job.py               finds the rank, the world size, and a name that the whole job shares
rank.py              `RankTracker`, which follows the model's parallelism
compute_time.py      times the rank's own work
pipeline.py          finds a pipeline, names its stages, and follows its schedule
layout.py            works out this rank's part of the batch, of the model and of a pipeline
observer.py          summarises this rank's shard of each tensor
snapshot_pieces.py   picks this rank's piece of each tensor in a snapshot
partitions.py        the hooks on the optimizers of DeepSpeed and FSDP1

Access to DTensors and FSDP's parameters is in `_frameworks.torch.sharding`.
"""
