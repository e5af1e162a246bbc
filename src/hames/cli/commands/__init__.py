"""One module for each command, named like it. See `hames.cli.command` for how to write one."""
