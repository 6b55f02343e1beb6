"""Tables for the terminal."""

from collections.abc import Iterable, Sequence


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(title, overflow="fold") for title in header), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*(_format_cell(value) for value in row))
    Console(markup=False, emoji=False, highlight=False).print(table)


def _format_cell(value: object) -> str:
    text = f"{value:5.1f}" if isinstance(value, float) else "" if value is None else str(value)
    return "".join(filter(str.isprintable, text))
