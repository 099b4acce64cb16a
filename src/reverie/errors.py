"""The exceptions that Reverie raises on purpose."""


class ReverieError(Exception):
    """A problem that the user can put right. The message is one line: the cause, then the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))


class WriteError(ReverieError):
    """A file could not be written, as on a full disk."""
