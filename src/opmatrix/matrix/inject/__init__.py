"""A cell in this process: the simulated host, and stand-ins for what has nothing to do with the operators."""
