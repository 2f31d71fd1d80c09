"""This is our own chat: its socket, history, hooks, retrieval and stores."""
