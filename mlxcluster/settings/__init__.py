"""Settings are declared once, as frozen dataclasses.

The same declaration yields a setting's flag, YAML key, checks, help and reference entry.
"""

from mlxcluster.settings.schema import Option, Settings, options, setting
from mlxcluster.settings.yaml_file import read_yaml, to_yaml

__all__ = ["Option", "Settings", "options", "read_yaml", "setting", "to_yaml"]
