"""The chat in a terminal. Like the benchmark, it is an ordinary client."""
