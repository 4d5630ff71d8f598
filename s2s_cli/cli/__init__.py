"""The command line. A command's module defines `EXAMPLE`, `COMMON_FLAGS`, and `run_command` or `build_command`."""
