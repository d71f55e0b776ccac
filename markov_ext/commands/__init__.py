"""The subcommands that are not part of the core, one per module."""
