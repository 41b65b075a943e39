import copy

import pytest

from trpc._codec import registry, signatures


@pytest.fixture
def own_registry(monkeypatch):
    """What the test registers is forgotten afterwards."""
    for name in ("by_type", "by_name", "families", "named_in_fields"):
        monkeypatch.setattr(registry, name, copy.copy(getattr(registry, name)))
    monkeypatch.setattr(signatures, "_named_in_fields", type(signatures._named_in_fields)())
