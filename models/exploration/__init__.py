"""Model checking of the real code: every interleaving of a few routers, within stated bounds.

With its clock and randomness fixed, a router is a function from the answers that it has had to the
store calls that it makes next. replica.py learns that function by running the router, once for each
history of answers. search.py visits every state that the replicas and the stores can reach, by the
moves of moves.py, and invariants.py checks each. See docs/exploration.md.
"""
