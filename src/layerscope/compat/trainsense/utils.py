"""Headings for printed results."""

__all__ = ["print_section"]


def print_section(title: str, char: str = "=", length: int = 60) -> None:
    rule = char * length
    print(f"\n{rule}\n{str(title).center(length).rstrip()}\n{rule}")
