"""Public names, on their way into `__init__.py`."""

__all__: list[str] = []
