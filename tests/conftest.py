def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also what CI leaves out")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        left_out = [item for item in items if item.get_closest_marker("beyond_ci")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]
