"""The `uniter` subcommands: each module parses arguments, calls the library and returns what to print."""
