"""This package speculates for applications that own their history, and speak a known API."""
