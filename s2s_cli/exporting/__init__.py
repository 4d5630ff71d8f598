"""`s2s export`: convert a torch model to verified ONNX graphs, in a directory that runs without torch."""
