"""The embedded engine. Start reading at `engine.py`."""
