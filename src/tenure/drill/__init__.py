"""The fault drill behind `tenure drill` (spec/drill.md). Nothing here is public.

Pure: `history`, and over it `checker`, `figures` and `timeline`.
In the drill's process: `run`, `faults`, `stalls`, `cluster`, `client`, `child` and `audit`.
In each replica's process: `replica`, `links` and `clock`. `messages` pass between the two.
"""
