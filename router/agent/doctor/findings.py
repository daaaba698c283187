"""What a check has to say."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    level: Literal["problem", "advice", "unchecked"]
    """A problem loses traffic, or stops the agent."""
    check: str
    what: str
    cure: str = ""

    def __str__(self) -> str:
        return f"{self.what}; {self.cure}" if self.cure else self.what
