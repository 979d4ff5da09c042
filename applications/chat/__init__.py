"""The chat page that `mlxcluster serve` shows. `page/` is its source, and `static/` its build."""

from pathlib import Path

PAGE = Path(__file__).with_name("static")
