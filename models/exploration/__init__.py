"""Every interleaving of a few real routers, within stated bounds. See docs/exploration.md.

With its clock and randomness fixed, a router is a function from the answers it has had to the
store calls it makes next. replica.py learns that function by running the router, once for each
history of answers. search.py visits every state that the replicas and the stores can reach.
"""
