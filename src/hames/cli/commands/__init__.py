"""Each module is the command of the same name. See `hames.cli.command` for how to write one."""
