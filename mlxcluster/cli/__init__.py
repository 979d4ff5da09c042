"""The command line: flags to settings, and errors to messages and exit codes."""
