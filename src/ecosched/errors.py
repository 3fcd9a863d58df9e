"""Errors that the command line shows as a cause and a remedy."""


class EcoschedError(Exception):
    """Something failed that the user can act on."""

    exit_status = 1

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause}\n{remedy}".rstrip())
        self.cause = cause
        self.remedy = remedy


class InputError(EcoschedError):
    """What the user typed or supplied cannot be used."""

    exit_status = 2


class OverBudget(EcoschedError):
    """A tracked block has used its budget, or is predicted to."""
