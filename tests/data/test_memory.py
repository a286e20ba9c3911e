from opassay.data import memory


def test_a_container_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 300\nfile 5000\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert memory.free_bytes() == 700
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.free_bytes() > 2**20
