"""Records of finished runs that other programs wrote, or other people's queues, as jobs."""
