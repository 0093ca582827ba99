"""Devices, the mesh over them, and the hosts of a slice."""
