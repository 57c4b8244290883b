"""What the web layer and operations may see of a router, beyond its public face."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tenure.router import Router


class Inside:
    def __init__(self, router: Router) -> None:
        self.terms = router._terms
        self.keys = router._keys
        self.runtime = router._services.runtime
        self.handles = router._registry.handles
        self.find = router._registry.find
