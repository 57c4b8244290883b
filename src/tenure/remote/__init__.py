"""Any process reaches any tenant: what lies behind `TenantRef` and moves (spec/remote.md).

A remote transaction passes through these files, from the caller to the owner:

1. ref.py is the public `TenantRef`. aio.py is how its async calls wait.
2. routing.py starts each transaction wherever the tenant is, which search.py finds out.
3. caller.py stands in for the commit protocol and the ledger, and sends their calls over a link.
4. owner.py answers them, with the same `Commit` that the owner's own callers get.

Tenants also move on request:

- asking.py asks an owner for a handoff, and balance.py decides when to do so unprompted.
- giving.py is the owner's side, and also returns what a job has only borrowed.

peers.py holds all of this for one router.
"""
