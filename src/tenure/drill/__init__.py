"""The fault drill behind `tenure drill` (spec/drill.md). Nothing here is public.

The drill starts replica processes, sends them work, injects faults, and records what happens. At
the end it restores every ledger from the stores, and checks the record against them.

- In the drill's process: `run` leads, `cluster` drives the replicas, and `faults` disturbs them.
- In each replica's process: `replica`.
- In both: `messages` is what they send each other, and `workload` is the SQL.
- Without I/O: `history` is the record, `checker` finds violations in it, and `report` sums it up.
"""
