"""`s2s generate`: decode text on onnxruntime or torch. The entry point is generator.py."""
