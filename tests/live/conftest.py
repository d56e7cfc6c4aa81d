import os
import tempfile
from pathlib import Path

import pytest

from rig.balancer import remove_state
from rig.campus import Campus
from rig.lab import Lab
from rig.site import Site


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("first"))


@pytest.fixture(autouse=True, scope="session")
def root():
    assert os.geteuid() == 0, "the live tests need root; `scripts/test --quick` runs the others"


@pytest.fixture
def lab():
    with Lab() as lab:
        yield lab


@pytest.fixture
def site(lab):
    return Site(lab)


@pytest.fixture(scope="module")
def campus():
    with Campus() as campus:
        campus.add_router()
        yield campus


@pytest.fixture
def state_dir():
    """A place in memory for `--state-dir`, which doesn't exist yet."""
    with tempfile.TemporaryDirectory(prefix="sidelane-", dir="/dev/shm") as parent:
        yield Path(parent, "state")


@pytest.fixture
def socket_path():
    """Short enough for a Unix socket, which pytest's own directories may not be."""
    with tempfile.TemporaryDirectory(prefix="sidelane-") as directory:
        yield Path(directory, "port.sock")
        remove_state(Path(directory, "port.sock"))
