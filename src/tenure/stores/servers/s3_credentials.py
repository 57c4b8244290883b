"""AWS credentials that can be read again while their client lives (S3-4).

The SDK renews those that state when they expire. All others it reads once, so a rotated key would
need a restart. A new client would find the new key, but it might find a new endpoint too.
"""

from __future__ import annotations

import math
from typing import Any

import boto3
from botocore.credentials import Credentials
from botocore.exceptions import NoCredentialsError

from tenure.runtime import Runtime

REREAD_PAUSE_S = 1


class RotatingCredentials(Credentials):  # type: ignore[misc]  # botocore has no annotations
    """Stands in for `current`, which is whatever the usual AWS settings last gave."""

    def __init__(self, region: str | None, runtime: Runtime) -> None:
        super().__init__(access_key="", secret_key="")
        self._region = region
        self._runtime = runtime
        self._lock = runtime.lock()
        self._next_read = -math.inf
        self.current = self._read()

    def load_credentials(self) -> RotatingCredentials:
        """What a session asks of its credential provider."""
        return self

    def get_frozen_credentials(self) -> Any:
        """What the SDK asks for before it signs each request."""
        if self.current is None:
            raise NoCredentialsError
        return self.current.get_frozen_credentials()

    def replace(self, refused: object) -> bool:
        """Whether there are now others to try. Callers refused together share one reading."""
        with self._lock:
            if self.current is refused and self._runtime.monotonic() >= self._next_read:
                try:
                    # A file that is being rewritten may be empty for a moment.
                    self.current = self._read() or refused
                finally:
                    self._next_read = self._runtime.monotonic() + REREAD_PAUSE_S
            return self.current is not refused

    def _read(self) -> Any:
        # Only a new session reads the files again.
        return boto3.Session(region_name=self._region).get_credentials()
