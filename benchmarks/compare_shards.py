"""Compares two sharded checkpoints of 2 GB, in each format, and measures the heap that it takes.

The distributed checkpoint is written by two ranks. Its largest tensor takes 1 GiB and is split by
columns, so that every row has to be assembled. One element differs, and has to be found.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

from benchmarks.compare import FIGURES, MOST_HEAP_MB, run

SHAPES = {"embedding": (65536, 4096)} | {f"w{i:02}": (4096, 4096) for i in range(16)}


def tensor(rows, columns, change):
    values = torch.linspace(1, 2, columns).repeat(rows, 1)
    values[-1, -1] += change
    return values


def save_as_rank(rank, folder, change):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}.store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    state = {
        name: DTensor.from_local(
            tensor(rows, columns // 2, change * rank * (name == "embedding")), mesh, [Shard(1)]
        )
        for name, (rows, columns) in SHAPES.items()
    }
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, sync_files=False))
    dist.barrier()


def write_distributed(folder, change):
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=save_as_rank, args=(n, folder, change)) for n in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()


def shard_writer(main, write):
    def write_shards(folder, change):
        folder.mkdir()
        stem, suffix = main.split(".")
        files = {name: f"{stem}-{n:05}-of-00017.{suffix}" for n, name in enumerate(SHAPES, 1)}
        for name, file in files.items():
            write({name: tensor(*SHAPES[name], change * (name == "embedding"))}, folder / file)
        (folder / f"{main}.index.json").write_text(json.dumps({"weight_map": files}))

    return write_shards


WRITERS = {
    "distributed": write_distributed,
    "safetensors": shard_writer("model.safetensors", save_file),
    "torch.save": shard_writer("pytorch_model.bin", torch.save),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", choices=WRITERS, action="append", help="the default is all")
    heaps = []
    for name in parser.parse_args().format or WRITERS:
        with tempfile.TemporaryDirectory() as root:
            folders = [Path(root) / side for side in ("target", "reference")]
            for change, folder in enumerate(folders):
                WRITERS[name](folder, change)
            figures, seconds, cpu, heap = run("layerscope", map(str, folders))
        assert [row[FIGURES.index("max_abs")] for row in figures] == [1] + [0] * 16
        print(f"  {name:12}{seconds:6.1f} s{cpu:7.1f} s of CPU{heap:7.0f} MB of heap", flush=True)
        heaps.append(heap)
    met = max(heaps) < MOST_HEAP_MB
    print(f"{max(heaps):.0f} MB, target {MOST_HEAP_MB} MB: {'met' if met else 'MISSED'}")
    sys.exit(not met)


if __name__ == "__main__":
    main()
