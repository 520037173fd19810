"""With `pytest -p tests.first_cases`, a test that has many cases runs only its first."""


def pytest_collection_modifyitems(config, items):
    first = {}
    for item in items:
        first.setdefault(item.nodeid.partition("[")[0], item)
    kept = set(first.values())
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = first.values()
