"""A run's folder that is moved, deleted or reused, and the files that a kill leaves in it."""

import shutil
import sys
import time
import warnings

import pytest

from layerscope import LayerscopeWarning
from layerscope._store import claims
from layerscope._store.filesystem.folder import LocalFolder, open_folder
from tests.store.outages.training import Training, files_in, wait_for
from tests.store.synthetic import new_writer, stats

STORES = ["zarr", "icechunk"]


@pytest.fixture
def warned():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(w.message) for w in caught if w.category is LayerscopeWarning]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says where a folder went")
@pytest.mark.parametrize("store", STORES)
def test_a_moved_folder_is_followed(path, home, warned, store):
    commits = {"commit_every": 2} if store == "icechunk" else {}
    training = Training(path, store=store, snapshot_every=1, **commits)
    training.train(2)
    training.rec._session.writer.outbox.flush("tensors")
    training.rec.flush()
    training.train(2)
    wait_for(lambda: len(list(path.glob("snapshots/*.parquet"))) == 3)
    path.rename(moved := path.with_name("moved"))
    training.train(3)
    training.rec.close()
    assert training.rec.path == str(moved)
    training.assert_whole()
    assert not path.exists() and not files_in(home)
    assert ["was moved to" in message for message in warned()] == [True]


@pytest.mark.parametrize("store", STORES)
def test_a_deleted_folder_is_not_made_again(path, home, warned, send, capsys, store):
    training = Training(path, store=store, snapshot_every=1)
    training.train(2)
    training.rec.flush()
    shutil.copytree(path, copy := path.with_name("on another disk"))
    shutil.rmtree(path)
    training.train(3)
    training.rec.close()
    assert ["moved, deleted or replaced" in message for message in warned()] == [True]
    assert "layerscope send NEW_PATH" in capsys.readouterr().err
    assert send().exit_code == 2
    assert not path.exists()
    assert send(copy).exit_code == 0
    training.assert_whole(copy)


@pytest.mark.slow
@pytest.mark.parametrize("keeps_root", [False, True])
def test_a_reused_folder_is_left_alone(path, home, warned, send, keeps_root):
    old = Training(path, snapshot_every=1, max_snapshot_bytes=1, max_bytes=1)
    for _ in range(3):
        old.train(1)
        old.rec.flush()
    # Moved, since the old writer's threads may add and remove files while a folder is deleted.
    # Without its manifest, the writer cannot follow it in the moment between the two.
    (path / "run.json").unlink()
    for entry in list(path.iterdir()) if keeps_root else [path]:
        shutil.rmtree(entry.rename(path.with_name(f"old-{entry.name}")), ignore_errors=True)
    new = Training(path, snapshot_every=1)
    new.train(4)
    new.rec.close()
    before = files_in(path)
    old.train(20)
    old.rec.close()
    assert send().exit_code == send(path).exit_code == 2
    assert files_in(path) == before
    assert sum("moved, deleted or replaced" in message for message in warned()) == 1
    assert send("--discard", path).exit_code == 0
    assert not files_in(home)


def test_a_folder_that_is_replaced_in_the_middle_of_a_write(path, monkeypatch):
    writer, create = new_writer(path, []), LocalFolder.create

    def late(*arguments, **keywords):
        monkeypatch.undo()
        shutil.rmtree(path)
        new_writer(path).close()
        return create(*arguments, **keywords)

    monkeypatch.setattr(LocalFolder, "create", late)
    with pytest.raises(OSError, match="replaced"):
        writer.append("stats", stats([0]))
    writer.close()
    assert not list(path.glob("stats/*"))


def contents(folder, directory=""):
    found = {}
    for name, size in folder.list(directory).items():
        name = f"{directory}/{name}".lstrip("/")
        found |= {name: folder.read(name)} if size else contents(folder, name)
    return found


@pytest.mark.slow
def test_a_reused_url_is_left_alone(s3, warned, monkeypatch):
    monkeypatch.setattr(claims, "BEAT_SECONDS", 2.0)
    url, options = s3.url(), {"storage_options": s3.storage_options, "snapshot_every": 1}
    folder = open_folder(url, s3.storage_options)
    old = Training(url, **options)
    old.train(1)
    old.rec.flush()
    wait_for(lambda: folder.list("attempts"))  # So the next heartbeat is seconds away.
    for name in sorted(contents(folder), key=lambda name: name != "run.json"):
        folder.delete(name)
    # SeaweedFS goes on listing the emptied folders, so `watch` would not take the URL.
    new = Training(new_url := s3.url(), **options)
    new.train(1)
    new.rec.close()
    before = contents(open_folder(new_url, s3.storage_options))
    for name, data in before.items():
        folder.write(name, data)
    old.train(2)
    old.rec.flush()
    time.sleep(claims.BEAT_SECONDS + 0.5)
    old.rec.close()
    assert contents(folder) == before
    assert ["replaced" in message for message in warned()] == [True]


def test_a_resume_removes_the_temporary_files_of_dead_writers_only(path):
    new_writer(path).close()
    stale = [path / place / f".{'0' * 32}.tmp" for place in ("", "stats", "tensors/a/weight/b")]
    for file in stale:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    (path / ".notes.tmp").touch()
    with LocalFolder(str(path)).create("incidents/live") as sink:
        new_writer(path, resume=True).close()
        sink.write(b"whole")
    assert (path / "incidents" / "live").read_bytes() == b"whole"
    assert [file.name for file in path.rglob("*.tmp")] == [".notes.tmp"]
