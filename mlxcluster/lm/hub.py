"""Fetching a model's files from the hub, or from a mirror of it."""

import os
from pathlib import Path

# Other formats' folders, and the logs of the model's own training.
UNWANTED = ["*/*", "*_results.json", "trainer_state.json"]
CONFIGS = ("config.json", "adapter_config.json")
TIMEOUT_S = 30


def download(name: str, wanted: list[str]) -> Path:
    """The folder in the client's cache that has the files of these patterns."""
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]
    from huggingface_hub.utils.tqdm import disable_progress_bars

    is_cached = isinstance(hub.try_to_load_from_cache(name, "model.safetensors"), str)
    if is_cached and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        disable_progress_bars()  # They would only count to zero.
    try:
        folder = Path(hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns=UNWANTED))
        # With no tree to check it against, the client takes any cached folder to be complete.
        if any(folder.glob("*.safetensors")) and any((folder / x).exists() for x in CONFIGS):
            return folder
    except LocalEntryNotFoundError as error:
        if not isinstance(error.__cause__, HfHubHTTPError):
            raise
    # A mirror may serve files by name and yet not list the tree, which a snapshot needs.
    listed = [file.rfilename for file in hub.model_info(name, timeout=TIMEOUT_S).siblings or []]
    listed.sort(key=lambda file: file in CONFIGS)  # Last, so that it shows the rest to be there.
    files = filter_repo_objects(listed, allow_patterns=wanted, ignore_patterns=UNWANTED)
    folders = {Path(hub.hf_hub_download(name, file)).parent for file in files}
    if len(folders) != 1:
        raise OSError("it has no model files, or they changed during the download")
    return folders.pop()
