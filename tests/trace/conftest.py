import pytest
from traces import Job


@pytest.fixture
def job(build_dir, tmp_path):
    made = Job(build_dir / "tests" / "traced_rank", tmp_path)
    yield made
    made.end()
