"""How far a request may fall behind plain decoding. Its reply may end at any token."""

_SHARE = 0.07  # of the time that plain decoding would have taken so far, with the prefill


class LossLimit:
    def __init__(self, prefill_seconds: float = 0.0) -> None:
        self.spare_seconds = _SHARE * prefill_seconds
        """The next step may waste so long. What drafts have won counts in full."""

    def earn(self, plain_seconds: float, won: float) -> None:
        """A step did the work of `plain_seconds`, and took `won` seconds less."""
        self.spend(-_SHARE * plain_seconds - won)

    def spend(self, seconds: float) -> None:
        """What a stall or a wrong estimate overdraws is written off."""
        self.spare_seconds = max(0.0, self.spare_seconds - seconds)
