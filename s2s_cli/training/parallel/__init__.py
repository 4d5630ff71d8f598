"""Multiprocess training: worker processes with shared memory, and distributed ranks."""
