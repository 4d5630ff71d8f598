"""s2s preprocess: from files of pairs to a data directory. Start with pipeline.py."""
