"""Fetching a model's files from the hub, or from a mirror of it."""

import os
from pathlib import Path

# Other formats' folders, and the logs of the model's own training.
UNWANTED = ["*/*", "*_results.json", "trainer_state.json"]
TIMEOUT_S = 30


def download(name: str, wanted: list[str]) -> Path:
    """The folder in the client's cache that has the files of these patterns."""
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
    from huggingface_hub.utils import filter_repo_objects
    from huggingface_hub.utils.tqdm import disable_progress_bars

    is_cached = isinstance(hub.try_to_load_from_cache(name, "model.safetensors"), str)
    if is_cached and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        disable_progress_bars()  # They would only count to zero.
    try:
        return Path(hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns=UNWANTED))
    except LocalEntryNotFoundError as error:
        if not isinstance(error.__cause__, HfHubHTTPError):
            raise
    # A mirror may serve files by name and yet not list the tree, which a snapshot needs.
    listed = [file.rfilename for file in hub.model_info(name, timeout=TIMEOUT_S).siblings or []]
    files = filter_repo_objects(listed, allow_patterns=wanted, ignore_patterns=UNWANTED)
    folders = {Path(hub.hf_hub_download(name, file)).parent for file in files}
    if len(folders) != 1:
        raise OSError("it has no model files, or they changed during the download")
    return folders.pop()
