"""`mlxcluster export`: a checkpoint as a model to ship, written a tensor at a time."""

import logging
import os
import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from mlxcluster import disk
from mlxcluster.arrays import DTYPES, Backend, Host
from mlxcluster.cli.export_checks import check_loads, compare, held_out_answers
from mlxcluster.cluster.placement import DeviceSettings
from mlxcluster.command import Command, Session
from mlxcluster.errors import ClusterError, InputError
from mlxcluster.lm import ChatEncoder, ChatSettings, ModelSource, find_model
from mlxcluster.lm.adapters import fused_tensors, load_adapter, save_adapter
from mlxcluster.lm.backend import load_model
from mlxcluster.lm.blockwise import answer_losses
from mlxcluster.lm.export_folder import export_folder
from mlxcluster.lm.export_quantized import export_quantized
from mlxcluster.lm.model_files import ModelFiles
from mlxcluster.lm.ollama import modelfile
from mlxcluster.lm.weights import ModelBackend
from mlxcluster.paths import expanded
from mlxcluster.settings import setting
from mlxcluster.training.checkpoints import trained_with

log = logging.getLogger(__name__)

# The folders of an export with --no-fuse.
BASE, ADAPTERS = "base", "adapters"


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
    dtype: Literal["fp32", "fp16", "bf16"] | None = setting(
        None,
        "Of the weights. By default fp32, since rounding to bf16 can erase much of a small update. "
        "In MLX's quantized format it is of the scales and norms, and by default the base's own.",
    )
    quantize: Literal["4", "8", "q8_0"] | None = setting(
        None, "So many bits a weight in MLX's format, or q8_0 in GGUF."
    )
    fuse: bool = setting(
        True, "Add the adapter into the weights. Or else write it beside the quantized base."
    )

    @property
    def precision(self) -> str:
        """Of a GGUF file."""
        return self.quantize or self.dtype or "fp32"

    def check_format(self) -> None:
        if self.format == "gguf" and self.quantize in ("4", "8"):
            raise InputError(
                f"--quantize {self.quantize} is MLX's format. Drop --format gguf, or pass q8_0."
            )
        if self.format != "gguf" and self.quantize == "q8_0":
            raise InputError("--quantize q8_0 is for GGUF. Add --format gguf, or pass 4 or 8.")
        if not self.fuse and self.quantize not in ("4", "8"):
            raise InputError("--no-fuse writes a quantized base. Add --quantize 4 or 8.")


def run(settings: ExportSettings, session: Session) -> None:
    if not settings.model:
        raise InputError("Name what to export: mlxcluster export runs/NAME/latest --out DIR")
    settings.check_format()
    source, trained = find_model(settings.model), trained_with(Path(settings.model))
    if not (settings.fuse or source.adapter):
        raise InputError(f"{settings.model} has no adapter. Drop --no-fuse.")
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
    kind = settings.precision.replace("fp", "f")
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
    xp, answers, display = session.xp, held_out_answers(chats, trained), session.display
    source = replace(source, chat_template=chats.template.to_export() or chats.source.chat_template)

    def measure(model: ModelBackend, what: str) -> list[Host]:
        return answer_losses(model, xp, answers, lambda i, n: display.phase(f"{what} {i}/{n}"))

    loads: dict[str, str] = {}
    with display:
        before = measure(_open(source, xp), "measuring")
        display.phase("writing")
        try:
            disk.clear_drafts(folder)
            with disk.draft_in(folder) as draft:
                draft.mkdir(parents=True)
                if names:
                    paths, system = [draft / x for x in names], trained.get("system_prompt", "")
                    written = _write_gguf(settings, source, chats, system, xp, paths)
                else:
                    saved_as, loads = _write_folder(settings, source, xp, draft, folder)
                    written = _open(saved_as, xp)
                exported = measure(written, "checking")[0]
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
    report = compare(exported, before, len(answers), _remedy(settings, source))
    return report | loads | {"Saved": str(saved)}, saved


def _remedy(settings: ExportSettings, source: ModelSource) -> str:
    """The advice for when rounding outweighs the adapter's effect."""
    if settings.quantize in ("4", "8") and source.is_quantized and settings.fuse:
        return "Add --no-fuse, which keeps the adapter exact, beside the base it was trained on."
    if settings.quantize:
        return "Drop --quantize, or pass 8." if settings.quantize == "4" else "Drop --quantize."
    return "Try --dtype fp32 or fp16."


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
    file = out if out.suffix.lower() == ".gguf" else out / f"{name}-{settings.precision}.gguf"
    is_taken = os.path.lexists(file.with_name("Modelfile"))
    names = [file.name, f"{file.stem}.Modelfile" if is_taken else "Modelfile"]
    _check_unused(file.parent, names)
    return file.parent, names


def _check_unused(folder: Path, names: list[str]) -> None:
    for name in names:
        if os.path.lexists(folder / name):
            raise InputError(f"{folder / name} exists. Pass a new --out.")


def _write_gguf(
    settings: ExportSettings,
    source: ModelSource,
    chats: ChatEncoder,
    system_prompt: str,
    xp: Backend,
    paths: list[Path],
) -> ModelBackend:
    """Gives the model with its weights as they are rounded in the file."""
    from mlxcluster.lm.gguf_file import write_gguf

    model = _open(source, xp)
    files, (file, for_ollama) = model.files, paths
    fused = files.tensors | fused_tensors(files, model.lora.layers)
    weights = {name: fused[name] for name in model.shapes}
    rounded = write_gguf(file, weights, files.source, chats, settings.precision)
    for_ollama.write_text(modelfile(file.name, chats, system_prompt), encoding="utf-8")
    written = _open(replace(source, adapter=None), xp)
    written.files.tensors |= rounded
    return written


def _write_folder(
    settings: ExportSettings, source: ModelSource, xp: Backend, draft: Path, out: Path
) -> tuple[ModelSource, dict[str, str]]:
    """Fuse in float32 and round once. Gives the model as it was written, and what loads it."""
    if settings.fuse and settings.quantize and int(settings.quantize) <= (source.quantize or 0):
        # Quantized weights lie on the grid, so a small change would round straight back to it.
        source = replace(source, quantize=None)
    model, folder = _open(source, xp), draft if settings.fuse else draft / BASE
    files, layers, dtype = model.files, model.lora.layers, settings.dtype and DTYPES[settings.dtype]
    fused = fused_tensors(files, layers) if settings.fuse else {}
    if not settings.quantize:
        export_folder(files, model.shapes, fused, folder, dtype or "float32")
        return find_model(str(folder)), check_loads(folder, ["mlx", "torch"])
    folder.mkdir(exist_ok=True)
    export_quantized(files, fused, folder, int(settings.quantize), dtype)
    if source.adapter and not settings.fuse:
        on_base = replace(source, name=str(out.resolve() / BASE), quantize=None)
        adapter = load_adapter(source.adapter, source, layers)
        save_adapter(adapter, on_base, layers, draft / ADAPTERS)
    return find_model(str(draft), base=str(folder)), check_loads(folder, ["mlx"])


def _open(source: ModelSource, xp: Backend) -> ModelBackend:
    """Build the model, without loading any weight."""
    return load_model(source, xp, "float32", frozen=False)


COMMAND = Command("Fuse a checkpoint into a model folder or a GGUF file.", ExportSettings, run)
