"""The settings of `--algo pretrain`."""

from dataclasses import dataclass

from applications.common import redeclare
from mlxcluster.data.source import SourceSettings
from mlxcluster.settings import setting
from mlxcluster.training.settings import TrainSettings

FRESH_LR = {"adamw": 1e-3, "sgd": 0.1}
PRETRAINED_LR = {"adamw": 5e-5, "sgd": 1e-3}


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(SourceSettings, TrainSettings):
    """Pretraining."""

    model: str = setting(
        "gpt2-tiny",
        "gpt2-tiny, moe-tiny, a language model by hub name or folder, or FILE.py:FUNCTION.",
        metavar="NAME",
    )
    data: str | None = setting(
        None,
        "A text file, a folder of them, a table with a column of text, or a hub data set. "
        "By default a small bundled sample.",
        metavar="SOURCE",
    )
    text_column: str | None = setting(
        None, "In a table. By default text, content or document.", metavar="NAME"
    )
    seq_len: int = setting(128, "Tokens in a sequence.", at_least=1, at_most=1 << 17)
    batch_size: int = setting(
        16, "Sequences in a step, over all ranks together.", at_least=1, at_most=65536
    )
    val_examples: int = setting(64, "Held-out sequences to validate on; 0 for none.", at_least=0)
    lr: float | None = redeclare(
        "lr",
        None,
        "Peak learning rate. By default 1e-3 for a new model and 5e-5 for a trained one; "
        "with sgd, 0.1 and 1e-3.",
    )
    warmup_steps: int = redeclare("warmup_steps", 20)
    checkpoint_steps: int = redeclare("checkpoint_steps", 50)
