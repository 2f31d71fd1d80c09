"""Each runner is a way to run a forward pass. `interface.py` says what the engine needs of one."""
