"""One module for each group of commands. `cli.main.COMMAND_GROUPS` lists each module's `app`.

Slow imports are `lazy`, so that `--help` loads none of them. typer evaluates the annotations of
every command at startup, so these must not use a lazily imported name.
"""
