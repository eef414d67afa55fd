import pytest

from cute_vsum.launcher import Launch
from tests.caches import forget


@pytest.fixture
def launched(monkeypatch):
    """Record the plan of every launch."""
    launches, run = [], Launch.run

    def record(launch, arguments):
        launches.append(launch.plan)
        run(launch, arguments)

    monkeypatch.setattr(Launch, "run", record)
    forget()  # a prepared call holds on to the method that it found
    yield launches
    forget()
