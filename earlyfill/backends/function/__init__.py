"""A host's own async generator as a backend."""
