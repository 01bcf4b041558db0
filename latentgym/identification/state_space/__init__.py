"""The joint state-space method."""
