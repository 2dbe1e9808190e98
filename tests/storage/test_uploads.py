"""The upload queue's ordering, over a folder on the disk."""

import pytest

from rlplatform.storage.store import ReadOnlyStore, Store
from rlplatform.storage.uploads import UploadQueue


def test_a_read_sees_every_write_that_was_queued_before_it():
    (folder := Store.open("run")).write("log.txt", b"a")
    uploads = UploadQueue(folder, require_ownership=lambda: None)
    uploads.append("log.txt", b"b")
    uploads.write("media/old", b"")
    uploads.write("media/new", b"")
    uploads.delete("media/old")
    assert (uploads.read("log.txt"), uploads.names("media")) == (b"ab", ["new"])
    uploads.close()


def test_nothing_is_written_after_an_upload_has_failed():
    (folder := Store.open("run")).write("file", b"")
    uploads = UploadQueue(folder, require_ownership=lambda: None)
    with pytest.raises(OSError, match="file"):
        uploads.write("file/weights", b"")
        uploads.write("manifest.json", b"{}")
        uploads.wait()
    assert folder.names() == ["file"]


def test_a_read_only_store_reads_and_changes_nothing():
    (folder := Store.open("run")).write("file", b"a")
    store = ReadOnlyStore(folder)
    store.write("file", b"b")
    store.append("file", b"c")
    store.delete("file")
    store.then(lambda inner: inner.delete("file"))
    assert (store.exists("file"), store.read("file")) == (True, b"a")
