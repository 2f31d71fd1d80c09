"""Puts the embedded engine behind the backend interface: requests in, text out."""
