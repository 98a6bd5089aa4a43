"""Which names of the operators a project uses, and who has them. Source is read, and nothing is run."""
