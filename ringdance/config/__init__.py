"""Settings: the schema, flags, TOML files, recipes and their precedence. It imports no torch."""
