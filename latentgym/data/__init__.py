"""`Trajectory`, channel names and channel selection."""
