"""One file for each kind of remote engine. `interface.py` says what each must supply."""
