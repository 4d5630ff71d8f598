"""Score outputs against references, analyze the errors, and compare models."""
