import pytest


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    """Where derived folders go."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    return tmp_path / "home/tercet/gguf/v2"
