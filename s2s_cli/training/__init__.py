"""Train a model directory from a data directory. Read run.py first: it calls the other modules in order."""
