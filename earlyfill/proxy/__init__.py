"""Speculation for applications that own their history and speak OpenAI's API. No sockets."""
