"""The queue in motion, and the background processes that keep it so."""
