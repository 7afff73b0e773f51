from pathlib import Path

import pytest


@pytest.fixture
def gem_runs():
    path = Path(__file__).resolve().parents[3] / "shared" / "data" / "gem-runs"
    if not path.is_dir():
        pytest.skip("the runs that the gem stored are outside data, and ../shared is absent")
    return path
