"""Errors, named for the user's situation. A message gives the problem, then the remedy."""


class UsageError(ValueError):
    """The job cannot be done as it was asked: a bad file, argument or environment."""


class NoTruth(Exception):
    """The function has no single right answer, as when it draws random numbers."""


def brief(error: BaseException | str, limit: int = 300) -> str:
    """Another library's error as one line that fits inside a sentence."""
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return text if len(text) <= limit else f"{text[: limit // 3]} ... {text[-2 * limit // 3 :]}"
