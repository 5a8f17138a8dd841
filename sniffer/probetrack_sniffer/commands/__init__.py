"""One module per subcommand, with a `main(arguments)`. `cli.COMMAND_MODULES` lists them."""
