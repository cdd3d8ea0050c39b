import pytest

import leverage as lv


@pytest.fixture(scope="session")
def reload(tmp_path_factory):
    """A model, after it was saved and loaded."""
    file = tmp_path_factory.mktemp("saved") / "model.npz"

    def run(model):
        model.save(file)
        return lv.load(file)

    return run
