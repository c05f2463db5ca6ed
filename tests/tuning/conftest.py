import pytest
from support.rigs import Card


@pytest.fixture
def card(monkeypatch, tmp_path):
    return Card(monkeypatch, tmp_path)
