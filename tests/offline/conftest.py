import pytest

pytest.register_assert_rewrite("offline.packets", "offline.scene")


@pytest.fixture
def scene(tmp_path_factory):
    """Makes a `Scene` from a configuration."""
    from offline.scene import Scene

    return lambda configuration: Scene(tmp_path_factory.mktemp("scene"), configuration)
