"""Leases, which give each tenant one owner at a time.

A lease is one row of the lease store. Each grant raises the row's epoch by one, and lasts for `ttl`
seconds unless it is renewed.

- rules.py: the row, and every decision about it, as pure functions. Start here.
- store.py: the interface that a lease store implements, and a base class that applies the rules.
- holder.py: the owner's side of one grant, with the fence and the confirm.
- renewer.py: the background task that renews all of a replica's leases.
- terms.py: the owner id, address, `ttl` and `margin` with which a lease is requested.
"""
