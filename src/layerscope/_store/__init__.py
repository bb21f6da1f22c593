"""The run format: everything that writes or reads a run's files. docs/format.md specifies them.

A run holds three Parquet tables (statistics, scalars and events), optional snapshots of full
tensors, and a few JSON files. Each resume starts a new *attempt*, and in a distributed job each
*rank* writes files of its own. One attempt of one rank is one writer, named by an `Origin`.

    RunWriter, SnapshotWriter -> outbox -> CheckedFolder -> Folder (a disk or an object store)
    Folder -> RunReader (tables), SnapshotReader (tensors) -> the rest of layerscope

writer.py          `RunWriter`: appends rows to the tables, and closes the run
reader.py          `RunReader`: the one reader of the tables, for live and finished runs
manifest.py        the JSON files: run.json, later attempts, joined ranks and statuses
hparams.py         the JSON files of the hyperparameters
opening.py         creates a run, resumes one, or joins the attempt of another rank
claims.py          the lock or heartbeat that keeps a second writer out
checked_folder.py  checks before each write that the run was not moved or replaced
attempts.py        which steps each attempt keeps, and how it ended
search.py          `RunSearch`: finds the runs under a folder or URL
incidents.py       the file that keeps a step in which a NaN or infinity appeared
notices.py         warnings for the user, such as the one about a run's size
filesystem/        files on a disk or in an object store, behind one interface
outbox/            the queues and the local spill that carry writes through an outage
tables/            the Parquet segments: their names, compaction, scans and DataFrames
snapshots/         full tensors as Zarr arrays, with their index and size cap
icechunk/          the optional, versioned store for snapshots
paramlake/         reads the stores that ParamLake wrote
"""
