"""Choosing one of the clusters nearby."""

from collections.abc import Callable
from typing import Any, ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.widgets import DataTable, Footer, Static

from mlxcluster.cluster.discovery.mdns import COLUMNS, NO_MULTICAST, Cluster

LOOKING = f"Looking for clusters. Start one with `mlxcluster train -n 2`.\n\n{NO_MULTICAST}"


class Picker(App[Cluster | None]):
    CSS = """
    #title { text-style: bold; padding: 1 2 0 2; }
    DataTable { height: auto; margin: 1 2; }
    #hint { color: $text-muted; padding: 0 2; }
    """
    BINDINGS: ClassVar[list[Any]] = [("q,escape,ctrl+c", "quit", "Quit")]
    ENABLE_COMMAND_PALETTE = False

    def __init__(self, nearby: Callable[[], list[Cluster]]) -> None:
        super().__init__()
        self._nearby = nearby
        self._shown: list[Cluster] = []

    def compose(self) -> ComposeResult:
        yield Static("Join a cluster", id="title")
        yield DataTable(cursor_type="row", cell_padding=2)
        yield Static(LOOKING, id="hint", markup=False)
        yield Footer()

    def on_mount(self) -> None:
        self.query_one(DataTable).add_columns(*COLUMNS)
        self.set_interval(0.25, self._update)

    def on_data_table_row_selected(self, event: DataTable.RowSelected) -> None:
        if (chosen := self._shown[event.cursor_row]).has_room:
            self.exit(chosen)
        else:
            self.notify(f"{chosen.name} has all its nodes.", markup=False)

    def _update(self) -> None:
        """The cursor stays on its cluster while others come and go."""
        table: DataTable[Text] = self.query_one(DataTable)
        under_cursor = [(c.addresses, c.port) for c in self._shown[table.cursor_row :][:1]]
        self._shown = self._nearby()
        table.clear()
        for row, cluster in enumerate(self._shown):
            style = "" if cluster.has_room else "dim"
            table.add_row(*(Text(cell, style) for cell in cluster.cells()))
            if (cluster.addresses, cluster.port) in under_cursor:
                table.move_cursor(row=row)
        self.query_one("#hint", Static).update("Enter joins." if self._shown else LOOKING)
