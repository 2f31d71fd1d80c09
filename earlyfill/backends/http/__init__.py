"""This backend stands in front of another server, and works through its prefix cache."""
