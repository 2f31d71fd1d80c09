"""The WebSocket chat's conversations: history, hooks, retrieval and stores. No sockets."""
