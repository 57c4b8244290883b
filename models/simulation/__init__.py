"""Deterministic simulation: real routers and SQLite files in virtual time, under injected faults.

docs/simulation.md says what is simulated and checked. To read the code, start at system.py, which
has the steps that a script can take. Then:

- `*_moves.py` and race_pairs.py choose the steps, and runs.py and state_machine.py make whole runs.
- replica.py, process.py, network.py, event_loop.py and preemption.py are what a router runs on.
- clients.py and operators.py call the routers, and check each outcome.
- observer.py passes each store call to the reference models, `*_reference.py`.
"""
