"""Mutants of order: a call left out, or two steps swapped. mutmut does not make them."""
