import pytest

from tests.docs.reader import Reader


@pytest.fixture
def reader(tmp_path, monkeypatch, capfd):
    return Reader(tmp_path, monkeypatch, capfd)
