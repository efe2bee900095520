import psutil

from monai_convformer.utils import free_memory


def test_the_tightest_limit_above_the_process_counts(tmp_path, monkeypatch):
    limit = psutil.Process().memory_info().rss + 2**27
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    monkeypatch.setattr(free_memory, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(free_memory, "GROUPS", tmp_path)
    assert free_memory.free_bytes() > 2**28
    (tmp_path / "job/memory.max").write_text(f"{limit}\n")
    assert 2**26 < free_memory.free_bytes() < 2**28
