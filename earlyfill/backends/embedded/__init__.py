"""This package adapts the embedded engine to the backend interface: requests in, text out."""
