"""The options of every command, with their conversion, validation and automatic defaults."""
