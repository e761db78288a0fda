"""The parts of `benchmarks/survey.py`."""
