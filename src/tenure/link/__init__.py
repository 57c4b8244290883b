"""The link: an encrypted connection between two replicas, which carries frames (spec/remote.md).

This package knows no tenant. From the bottom up:

- network.py is the port to the network, with its addresses. tls.py is the real network.
- frames.py turns frames into bytes and back. values.py does so for SQL's values and for errors.
- link.py is one end of a link, which notices when the other end is gone or frozen.
- dialer.py makes links and keeps idle ones, and listener.py accepts them.
"""
