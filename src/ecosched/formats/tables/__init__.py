"""The one reader of tables: `reader` finds the table in a file, and `table` types its columns."""
