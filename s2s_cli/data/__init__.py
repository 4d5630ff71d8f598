"""Text processing, batching, and the storage of data and model directories. Start with processor.py."""
