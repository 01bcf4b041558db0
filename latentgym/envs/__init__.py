"""One linear env, the random system and ControlGym's plants."""
