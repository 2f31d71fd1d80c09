"""This package is the Starlette app, with its pages and its listener."""
