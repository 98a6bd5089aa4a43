"""A cell as an environment."""
