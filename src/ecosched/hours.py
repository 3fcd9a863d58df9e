"""The hours of the week in which a machine may run jobs."""


def check(text: str, name: str) -> str:
    return text
