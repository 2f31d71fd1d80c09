"""This package replays typing against a server, as any client would, and reports the waits."""
