"""The neural networks. Start with interface.py."""
