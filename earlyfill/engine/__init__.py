"""This package is the embedded engine, which knows only tokens. Start reading at `engine.py`."""
