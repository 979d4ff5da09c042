"""Readers of users' files: from a file, folder or hub name to prompts in three splits."""

from mlxcluster.data.examples import Dataset, DataSettings, Example, Message, load_dataset
from mlxcluster.data.source import SourceSettings

__all__ = ["DataSettings", "Dataset", "Example", "Message", "SourceSettings", "load_dataset"]
