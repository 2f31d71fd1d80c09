"""This package works on a message before it is sent. Start reading at `box.py`."""
