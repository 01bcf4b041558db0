"""The uncertainty of any method's fit, and the checks behind its verdict. `estimation` puts the parts together."""
