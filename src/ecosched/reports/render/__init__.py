"""Reports as text, JSON, a page or an export."""
