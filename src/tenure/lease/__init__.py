"""Leases: the pure rules, the store port, the holder and its renewal."""
