"""The evidence beyond ordinary tests: proofs, model checking and simulation.

- proving.py, symbolic.py, induction.py, search.py and removal.py prove or refute a model with z3.
- lease_row.py, lease_fence.py and protocol*.py are the models that are proved.
- abstraction.py checks that real traces are runs of the protocol's model.
- exploration/ checks every interleaving of real routers, and simulation/ samples longer runs.
- lease_machine.py tests real lease holders and stores against a reference model.
- report/ writes docs/evidence.md.
"""
