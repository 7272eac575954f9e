"""A token bucket: what is rare happens at once, and what is frequent at a steady rate."""

import time


class TokenBucket:
    def __init__(self, per_second: float, burst: float) -> None:
        self._per_second = per_second
        self._burst = self._left = burst
        self._counted = time.monotonic()

    def take(self, cost: float = 1) -> bool:
        """Spend `cost` if that much is left."""
        now = time.monotonic()
        self.refund((now - self._counted) * self._per_second)
        self._counted = now
        if self._left < cost:
            return False
        self._left -= cost
        return True

    def refund(self, amount: float) -> None:
        self._left = min(self._burst, self._left + amount)
