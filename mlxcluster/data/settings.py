"""The settings that say which columns make the examples."""

from dataclasses import dataclass

from mlxcluster.data.source import SourceSettings
from mlxcluster.settings import setting


@dataclass(frozen=True, kw_only=True)
class DataSettings(SourceSettings):
    """Data."""

    prompt_column: str | None = setting(
        None,
        "The column of prompts or chats. By default messages, conversations, prompt, question "
        "or instruction.",
        metavar="NAME",
        replaces=("prompt_template", "text_column"),
    )
    completion_column: str | None = setting(
        None,
        "The column of answers. By default completion, answer, output or response.",
        metavar="NAME",
    )
    prompt_template: str | None = setting(
        None,
        'Build prompts from columns: "{subject}: {body}".',
        replaces=("prompt_column", "text_column"),
    )
    text_column: str | None = setting(
        None,
        "The column of whole documents, which have no prompt. By default text, if it is the only "
        "column.",
        metavar="NAME",
        replaces=("prompt_column", "prompt_template"),
    )
