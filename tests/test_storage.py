import hashlib
import os
import time
from unittest.mock import Mock

from monai_convformer.utils import storage


def test_a_settled_file_is_read_once_and_again_when_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(hashlib, "file_digest", reads := Mock(wraps=hashlib.file_digest))
    monkeypatch.setattr(storage, "SETTLED_SECONDS", 3600)
    (path := tmp_path / "scan").write_text("one")
    first = storage.files_digest([path])
    assert (storage.files_digest([path]), reads.call_count) == (first, 2)

    monkeypatch.setattr(storage, "SETTLED_SECONDS", -3600)
    assert (storage.files_digest([path]), storage.files_digest([path]), reads.call_count) == (first, first, 3)
    before = path.stat()
    time.sleep(0.02)
    path.write_text("two")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` would
    assert storage.files_digest([path]) != first
