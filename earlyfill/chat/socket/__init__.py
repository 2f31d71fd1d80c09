"""The WebSocket at /ws admits clients, and turns their frames into calls on a conversation."""
