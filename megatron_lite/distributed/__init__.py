"""Process groups, collectives, devices, and starting ranks."""
