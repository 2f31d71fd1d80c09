"""Early prefill in front of another server, through its prefix cache."""
