"""This package runs a terminal program behind a proxy of its own, and warms its prefix."""
