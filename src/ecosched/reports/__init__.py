"""Jobs in; terminal text and JSON out."""
