"""Starts an engine and serves the application: on a socket, or within this process."""
