"""Text from a file or a database, made fit to show."""


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)
