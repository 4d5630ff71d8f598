"""The built-in recipes, installed as s2s_cli.recipes."""
