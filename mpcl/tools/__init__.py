"""The `mpcl` command."""
