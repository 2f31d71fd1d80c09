"""Work done before the submit, for every backend. Start reading at `speculator.py`."""
