"""This backend is a host's own async generator."""
