"""The `shardgraph` command line interface.

Each subcommand is a module with `add_arguments(parser)` and `run_command(options, overrides)`, where `overrides` are
the `--section.key=value` arguments. The module's docstring is the subcommand's help text.
"""
