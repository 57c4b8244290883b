"""Mutation testing: break the code in many ways, and require that some check notices each.

There are three kinds of fault: mutmut's mutants (plugin.py, results.py), mutants of order (order/),
and named guards (guard.py, guards/, named.py). verdict.py runs the tests against any of them. See
docs/mutation.md.
"""
