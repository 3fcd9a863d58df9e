"""What the grid emits: series, regions, bundled averages and users' own files."""
