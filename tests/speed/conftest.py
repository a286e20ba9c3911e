def pytest_ignore_collect(collection_path, config):
    """Other tests check the built-in suites. Here they are only timed, and only on request."""
    return (
        True
        if collection_path.name == "test_builtin_speed.py" and not config.getoption("benchmark_only", False)
        else None
    )
