"""Requests and the events of a reply, as plain data. This imports nothing else of ours."""
