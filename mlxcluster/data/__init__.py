"""Readers of users' files: from a file, folder or hub name to examples in three splits."""

from mlxcluster.data.dataset import Dataset, load_dataset
from mlxcluster.data.example import Example
from mlxcluster.data.examples import Examples
from mlxcluster.data.messages import Message
from mlxcluster.data.settings import DataSettings
from mlxcluster.data.source import SourceSettings

__all__ = [
    "DataSettings",
    "Dataset",
    "Example",
    "Examples",
    "Message",
    "SourceSettings",
    "load_dataset",
]
