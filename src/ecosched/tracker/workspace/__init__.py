"""Views of the user's files: a pilot's overlay or copy, and a snapshot."""
