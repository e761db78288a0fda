# Stubs, on their way into _core.pyi.
