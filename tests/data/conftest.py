import json

import pytest

from mlxcluster.data import DataSettings, load_dataset


@pytest.fixture
def load(tmp_path):
    """Load rows from one JSONL file, or a dict of them from a folder of splits."""

    def loaded(rows, columns=(), validation_from_train=False, keep_overlap=False, **settings):
        folder = tmp_path / f"data{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        for name, table in (rows if isinstance(rows, dict) else {"rows": rows}).items():
            text = "".join(json.dumps(row) + "\n" for row in table)
            (folder / f"{name}.jsonl").write_text(text, encoding="utf-8")
        source = folder if isinstance(rows, dict) else folder / "rows.jsonl"
        return load_dataset(
            DataSettings(data=str(source), **settings),
            columns=columns,
            validation_from_train=validation_from_train,
            keep_overlap=keep_overlap,
        )

    return loaded
