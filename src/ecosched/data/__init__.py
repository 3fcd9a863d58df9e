"""What the grid emits: series, regions, bundled averages, live services and users' own files."""
