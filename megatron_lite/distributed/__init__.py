"""Process groups, collectives, starting ranks, and random streams."""
