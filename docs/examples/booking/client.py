"""Books a seat exactly once: `python client.py URL TOKEN SHOW`."""

import sys
import time
import uuid

import httpx


def book(client: httpx.Client, show: str, tries: int = 10) -> dict:
    headers = {"Idempotency-Key": str(uuid.uuid4())}  # one key for all the tries
    for _ in range(tries):
        try:
            response = client.post(f"/shows/{show}/bookings", headers=headers)
        except httpx.TransportError:  # no reply, so it may have been applied
            pause = 0.2
        else:
            if response.status_code < 500:
                return response.raise_for_status().json()
            pause = float(response.headers.get("Retry-After", 0.2))
        time.sleep(pause)
    raise TimeoutError(f"no answer yet; try again later with {headers}")


if __name__ == "__main__":
    url, token, show = sys.argv[1:]
    headers = {"Authorization": f"Bearer {token}"}
    # The timeout outlasts a lease term, which is what a dead owner can cost.
    with httpx.Client(base_url=url, headers=headers, timeout=15) as client:
        print(book(client, show))
