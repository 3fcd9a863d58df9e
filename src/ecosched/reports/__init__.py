"""Jobs in; terminal text, a page and exports out."""
