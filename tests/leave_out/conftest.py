import pytest

from leverage.analysis.held_out.exact import ExactRoute


@pytest.fixture
def deletions(monkeypatch):
    """The groups that have gone to a real deletion."""
    seen, deleted = [], ExactRoute.deleted

    def counted(route, group):
        seen.append(group)
        return deleted(route, group)

    monkeypatch.setattr(ExactRoute, "deleted", counted)
    return seen
