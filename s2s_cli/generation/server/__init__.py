"""The HTTP server of `s2s serve`."""
