"""Log readers and writers, and the schema of saved files."""
