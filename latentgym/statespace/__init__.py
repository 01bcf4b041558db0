"""Linear systems and innovation models: filtering, simulation and responses."""
