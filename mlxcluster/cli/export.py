"""`mlxcluster export`: a checkpoint as a model to ship, and what that cost in loss."""

import itertools
import logging
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mlxcluster import disk
from mlxcluster.arrays import DTYPES, Backend, Host
from mlxcluster.cluster.placement import DeviceSettings
from mlxcluster.command import Command, Session
from mlxcluster.data import Dataset, DataSettings, load_dataset
from mlxcluster.errors import ClusterError, InputError
from mlxcluster.lm import (
    ChatEncoder,
    ChatSettings,
    ModelSource,
    Predictor,
    find_model,
    load_predictor,
)
from mlxcluster.lm.all_weights import fused_weights
from mlxcluster.lm.backend import load_errors, load_model
from mlxcluster.lm.export_folder import export_folder
from mlxcluster.lm.model_files import ModelFiles
from mlxcluster.lm.ollama import modelfile
from mlxcluster.paths import expanded
from mlxcluster.settings import setting
from mlxcluster.training.answers import AnswerEncoder
from mlxcluster.training.checkpoints import trained_with
from mlxcluster.training.prompts import PromptEncoder, context_of, prompt_limit
from mlxcluster.training.splits import data_of, is_of_prompts

log = logging.getLogger(__name__)

PROBES, PROBE_PROMPT_TOKENS, PROBE_ANSWER_TOKENS = 8, 512, 64

Probe = tuple[Sequence[int], list[int]]


@dataclass(frozen=True, kw_only=True)
class ExportSettings(ChatSettings, DeviceSettings):
    """Export."""

    model: str | None = setting(
        None,
        "A checkpoint, a run folder, an adapter or a model.",
        metavar="NAME",
        positional=True,
        aliases=("--checkpoint-dir",),
    )
    out: str | None = setting(
        None, "A new folder, or for GGUF also a file name. By default exports/NAME.", metavar="PATH"
    )
    format: Literal["safetensors", "gguf"] = setting(
        "safetensors", "A folder for transformers and mlx-lm, or a file for llama.cpp."
    )
    dtype: Literal["fp32", "fp16", "bf16"] = setting(
        "fp32", "Of the weights. Rounding to bf16 can erase much of a small update."
    )
    quantize: Literal["q8_0"] | None = setting(None, "For GGUF: 8 bits a weight.")


def run(settings: ExportSettings, session: Session) -> None:
    if not settings.model:
        raise InputError("Name what to export: mlxcluster export runs/NAME/latest --out DIR")
    if settings.quantize and settings.format != "gguf":
        raise InputError("--quantize is for GGUF. Add --format gguf.")
    source, trained = find_model(settings.model), trained_with(Path(settings.model))
    if settings.format == "gguf":
        from mlxcluster.lm.gguf_file import unsupported_part

        if part := unsupported_part(source):
            log.warning(
                f"Because of its {part}, this model becomes a GGUF file in two steps. This one "
                "writes a folder. Run the next in a clone of github.com/ggml-org/llama.cpp."
            )
            return _export_for_converter(settings, source, trained, session)
    report, saved = _export(settings, source, trained, session)
    command = "llama-cli -m" if settings.format == "gguf" else "mlxcluster generate --model"
    session.display.summary(report | {"Next": f"{command} {shlex.quote(str(saved))}"})


def _export_for_converter(
    settings: ExportSettings, source: ModelSource, trained: dict[str, Any], session: Session
) -> None:
    kind = settings.quantize or settings.dtype.replace("fp", "f")
    out = _out(settings, source, trained)
    is_file = out.suffix.lower() == ".gguf"
    folder = out.with_suffix("") if is_file else out
    file = out if is_file else out / f"{_name(source, trained)}-{kind}.gguf"
    _check_unused(file.parent, [file.name])
    settings = replace(settings, format="safetensors", out=str(folder), quantize=None)
    report, _ = _export(settings, source, trained, session)
    arguments = [str(folder.absolute()), "--outfile", str(file.absolute()), "--outtype", kind]
    has_mtp = any(name.startswith("mtp.") for name in ModelFiles(find_model(str(folder))).tensors)
    if source.model_type.startswith(("qwen3_5", "qwen3_next")) and not has_mtp:
        arguments.append("--no-mtp")  # It expects their multi-token prediction layer.
    session.display.summary(
        report | {"Next": f"python convert_hf_to_gguf.py {shlex.join(arguments)}"}
    )


def _export(
    settings: ExportSettings, source: ModelSource, trained: dict[str, Any], session: Session
) -> tuple[dict[str, str], Path]:
    """Gives the report, and the path of the model."""
    folder, names = _destination(settings, source, trained)
    chats = ChatEncoder(source, settings.inheriting(trained))
    xp, probes = session.xp, _probes(chats, trained)
    source = replace(source, chat_template=chats.template.to_export() or chats.source.chat_template)

    with session.display:
        session.display.phase("measuring")
        losses = {"unfused": _loss(load_predictor(source, xp, "float32"), probes)}
        if source.adapter:
            losses["base"] = _loss(
                load_predictor(replace(source, adapter=None), xp, "float32"), probes
            )
        session.display.phase("writing")
        try:
            disk.clear_drafts(folder)
            with disk.draft_in(folder) as draft:
                draft.mkdir(parents=True)
                written = _write(settings, source, chats, trained, xp, draft, names)
                checked = {} if names else _check(draft)
                losses["exported"] = _loss(written, probes)
                del written  # Windows cannot move a file that is mapped.
                made = sorted(path.name for path in draft.iterdir())
                _check_unused(folder, made)  # Again, since writing can take minutes.
                for name in made:
                    (draft / name).rename(folder / name)
        except OSError as error:
            raise ClusterError(
                f"Cannot write to {folder}: {error.strerror}. Check --out."
            ) from error

    saved = folder / names[0] if names else folder
    return _compare(losses, len(probes)) | checked | {"Saved": str(saved)}, saved


def _name(source: ModelSource, trained: dict[str, Any]) -> str:
    path = Path(source.reference)
    return re.sub(r"[^\w.-]+", "-", f"{path.parent.name}-{path.name}" if trained else path.name)


def _out(settings: ExportSettings, source: ModelSource, trained: dict[str, Any]) -> Path:
    return expanded(settings.out) if settings.out else Path("exports", _name(source, trained))


def _destination(
    settings: ExportSettings, source: ModelSource, trained: dict[str, Any]
) -> tuple[Path, list[str]]:
    """The folder, and for GGUF the names of the file and of its Modelfile."""
    name, out = _name(source, trained), _out(settings, source, trained)
    if settings.format != "gguf":
        if out.suffix.lower() == ".gguf":
            raise InputError(f"--out {out} is a GGUF file's name. Add --format gguf.")
        if out.exists() and (out.is_file() or not all(map(disk.is_draft, out.iterdir()))):
            raise InputError(f"{out} is not empty. Pass a new --out.")
        return out, []
    file = (
        out
        if out.suffix.lower() == ".gguf"
        else out / f"{name}-{settings.quantize or settings.dtype}.gguf"
    )
    is_taken = os.path.lexists(file.with_name("Modelfile"))
    names = [file.name, f"{file.stem}.Modelfile" if is_taken else "Modelfile"]
    _check_unused(file.parent, names)
    return file.parent, names


def _check_unused(folder: Path, names: list[str]) -> None:
    for name in names:
        if os.path.lexists(folder / name):
            raise InputError(f"{folder / name} exists. Pass a new --out.")


def _write(
    settings: ExportSettings,
    source: ModelSource,
    chats: ChatEncoder,
    trained: dict[str, Any],
    xp: Backend,
    folder: Path,
    names: list[str],
) -> Predictor:
    """Fuse in float32 and round once. Returns the model as it was written."""
    network = load_model(source, xp, "float32", frozen=False)
    fused = fused_weights(network.files, network.lora.layers)
    if not names:
        export_folder(network.files, network.shapes, fused, folder, DTYPES[settings.dtype])
        return load_predictor(find_model(str(folder)), xp, "float32")
    from mlxcluster.lm.gguf_file import write_gguf

    weights = {name: fused(name) for name in network.shapes}
    source = network.files.source
    rounded = write_gguf(
        folder / names[0], weights, source, chats, settings.quantize or settings.dtype
    )
    text = modelfile(names[0], chats, trained.get("system_prompt", ""))
    (folder / names[1]).write_text(text, encoding="utf-8")
    written = Predictor(source, xp, "float32", frozen=False)
    written.stage.model.set_weights({name: xp.asarray(weight) for name, weight in rounded.items()})
    return written


def _check(folder: Path) -> dict[str, str]:
    """Each installed library loads the folder by itself, with no tensor missing."""
    errors = load_errors(folder)
    loading = [library for library, error in errors.items() if error is None]
    problems = [
        f"{library} does not load it: {error}." for library, error in errors.items() if error
    ]
    if not loading:
        raise InputError(f"The export failed. {' '.join(problems)} Use the checkpoint as it is.")
    for problem in problems:
        log.warning(f"{problem} Use {loading[0]}.")
    return {"Loads in": " and ".join(loading)}


def _probes(chats: ChatEncoder, trained: dict[str, Any]) -> list[Probe]:
    """Held-out answers of the checkpoint's data, or of the sample where those are not at hand."""
    answer_tokens = min(PROBE_ANSWER_TOKENS, context_of(chats.source) // 2)
    limit = prompt_limit(chats.source, PROBE_PROMPT_TOKENS, answer_tokens)
    prompts = PromptEncoder(chats, trained.get("system_prompt", ""), limit)
    encode = AnswerEncoder(prompts, "last", answer_tokens, trained.get("drop_reasoning", False))

    def probes_of(data: Dataset) -> list[Probe]:
        examples = (data.test or data.validation or data.train).sample(8 * PROBES)
        fitting = itertools.islice(filter(None, map(encode, examples)), PROBES)
        if not (last := [answered.data[-1] for answered in fitting]):
            raise InputError(f"No row of {data.name} has an answer that fits.")
        return [(d.tokens[: d.start], d.tokens[d.start :][:answer_tokens]) for d in last]

    if is_of_prompts(trained):
        try:
            return probes_of(data_of(trained))
        except InputError as error:
            log.info(f"The loss is measured on the bundled sample, since: {error}")
    return probes_of(load_dataset(DataSettings()))


def _loss(predictor: Predictor, probes: list[Probe]) -> Host:
    """Of each answer token."""
    return -np.concatenate([predictor.score(prompt, [answer]) for prompt, answer in probes])


def _compare(losses: dict[str, Host], answers: int) -> dict[str, str]:
    exported, unfused = losses["exported"], losses["unfused"]
    error = float(abs(exported - unfused).mean())
    report = {
        "Loss": f"{exported.mean():.5f} exported, {unfused.mean():.5f} unfused "
        f"({exported.mean() - unfused.mean():+.5f}, on {answers} answers)"
    }
    if "base" in losses and (effect := float(abs(unfused - losses["base"]).mean())):
        report["Error"] = f"{error:.2g} a token, against the adapter's own effect of {effect:.2g}"
        if error > effect / 4:
            log.warning(
                "Rounding changes this model by over a quarter as much as training did. "
                "Try --dtype fp32 or fp16."
            )
    return report


COMMAND = Command("Fuse a checkpoint into a model folder or a GGUF file.", ExportSettings, run)
