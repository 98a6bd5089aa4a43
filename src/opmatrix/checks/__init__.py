"""Checks of each operator, written once and run on any backend. docs/reference/extending.md shows how to add one.

`model` defines a Check and a Suite, `trial` is what a check's body works with, and `session` turns a check
into a Result. `suites` lists the operators.
"""
