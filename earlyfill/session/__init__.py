"""A conversation's state, and the policy of when to speculate. No sockets and no tensors."""
