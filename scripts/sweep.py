"""Try every architecture that both mlx-lm and transformers have, as a tiny random model.

    python -m scripts.sweep [MODEL_TYPE ...]

First the two libraries are compared. Then each backend is compared with transformers: in
log-probabilities, sampling, serving, the gradient and an export. Serving and the gradient are also
tried with a GPU's code. Last, both backends share it, under pipeline and, with all weights, fsdp.
The exit code is 1 if anything is wrong in silence. It needs Linux, and takes 18 minutes.
"""

import collections
import contextlib
import functools
import io
import json
import logging
import multiprocessing
import os
import pkgutil
import resource
import shutil
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm.models
import numpy as np
import torch
import transformers
from mlx_lm import utils
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from mlxcluster.arrays.random import Stream
from mlxcluster.cli.main import main as command
from mlxcluster.errors import InputError, Mismatch, first_line
from mlxcluster.inference.engine import Engine
from mlxcluster.inference.requests import Request, Token
from mlxcluster.inference.scheduler import Limits
from mlxcluster.lm import Sampling
from mlxcluster.lm.datum import Datum, cross_entropy
from mlxcluster.lm.lora_targets import is_experts
from mlxcluster.lm.model_config import config_for_both
from mlxcluster.lm.weight_mapping import is_transposed, to_transformers
from scripts.tiny_config import save_tiny
from tests.support.backends import on_the_cpu
from tests.support.language_models import (
    load,
    mlx_log_probs,
    nudged,
    relative_error,
    torch_log_probs,
    with_transformers,
)
from tests.support.runs import steps, train_in_threads, write_rows

WORKS, REFUSED, CRASHES, WRONG = "works", "refused", "crashes", "WRONG"
LIMIT_S, LIMIT_BYTES = 300, 4 << 30
TOLERANCE = 2e-3
PROMPT = list(range(40, 56))
COMPLETIONS = [list(range(90, 102)), [60, 61, 62], [70]]
DATA = [Datum.completing(PROMPT, completion) for completion in COMPLETIONS]
MODEL = Path("model")


class Wrong(Exception):
    """A result that differs from transformers'."""


def require_close(what: str, ours: Any, theirs: Any) -> None:
    error = np.abs(np.asarray(ours) - np.asarray(torch.as_tensor(theirs).detach())).max()
    if not error < TOLERANCE:
        raise Wrong(f"{what} off by {error:.2g}")


def log_probs_of(reference: Any) -> torch.Tensor:
    return torch_log_probs(reference, PROMPT, COMPLETIONS)


def make_model(model_type: str) -> None:
    log_probs_of(with_transformers(save_tiny(model_type, MODEL)))


def compare_libraries() -> None:
    file = shutil.copytree(MODEL, Path("for-mlx-lm")) / "config.json"
    file.write_text(json.dumps(config_for_both(json.loads(file.read_text()))))
    theirs, _ = utils.load_model(file.parent)
    expected = log_probs_of(with_transformers(MODEL))
    require_close("mlx-lm", mlx_log_probs(theirs, PROMPT, COMPLETIONS), expected)


def check_backend(backend: str) -> None:
    xp, reference = on_the_cpu(backend), with_transformers(MODEL)
    model, initial = load(MODEL, xp, lora_rank=2)
    ours = np.concatenate(model.at(initial).log_probs(DATA))
    require_close("log-probabilities", ours, log_probs_of(reference))

    prompts = [PROMPT, PROMPT[:3], [*PROMPT[:9], 99]]
    streams = [[Stream(i, j) for j in range(2)] for i in range(len(prompts))]
    groups = model.at(initial).generate(prompts, streams, Sampling(10, (), scored=True))
    for prompt, group in zip(prompts, groups, strict=True):
        expected = torch_log_probs(reference, prompt, [sampled.tokens for sampled in group])
        require_close("sampling", [x for sampled in group for x in sampled.log_probs], expected)

    check_serving(model.at(initial), reference)
    params = nudged(xp, initial, size=0.02)
    tuned = check_gradient(model, params, reference)
    require_close("export", exported(model, params, backend).detach(), tuned)

    if any(map(is_experts, model.predictor.stage.model.lora.layers)):
        model, initial = load(MODEL, xp, lora_rank=2, lora_targets=("experts",))
        params = nudged(xp, initial, size=0.05)
        ours = np.concatenate(model.at(params).log_probs(DATA))
        require_close("LoRA on experts", ours, exported(model, params, backend))


def check_gpu_code(backend: str) -> None:
    xp, reference = on_the_cpu(f"{backend}-as-gpu"), with_transformers(MODEL)
    model, initial = load(MODEL, xp, lora_rank=2)
    check_serving(model.at(initial), reference)
    check_gradient(model, nudged(xp, initial, size=0.02), reference)


def check_serving(predictor: Any, reference: Any) -> None:
    """Requests join and leave, one has its prompt scored, and then each has a second turn."""
    prompts = [PROMPT, PROMPT[:3], PROMPT, PROMPT[:1], PROMPT[2:]]
    replies = collections.defaultdict[int, list[Token]](list)
    with predictor.sampling() as pipeline:
        engine = Engine(pipeline, Limits(3, 512, 1, pipeline.forks_anywhere, chunk_tokens=8))
        for turn in (range(5), range(5, 10)):
            for i in turn:
                options = {"temperature": 1.0, "scored": True, "scores_prompt": i == 4}
                engine.scheduler.add(Request(i, prompts[i], len(prompts[i]), 12 - i, (), **options))
            while not engine.is_idle:
                for token in engine.step():
                    replies[token.request].append(token)
            prompts += [[*prompts[i], *(x.token for x in replies[i]), 70, 80] for i in turn]
    for i, reply in replies.items():
        expected = torch_log_probs(reference, prompts[i], [[x.token for x in reply]])
        require_close("serving", [x.logprob for x in reply], expected)
    expected = torch_log_probs(reference, prompts[4][:1], [prompts[4][1:]])
    require_close("prompt scores", [x for x, _ in replies[4][0].prompt_scores], expected)
    if not replies[5][0].cached_tokens:
        raise RuntimeError("a second turn is not served from the cache")


def check_gradient(model: Any, params: dict[str, Any], reference: Any) -> torch.Tensor:
    """Gives the log-probabilities with that adapter."""
    xp, unshared = model.xp, [datum._replace(shared_prefix=0) for datum in DATA]
    tuned, gradient = with_lora(reference, {name: xp.to_host(x) for name, x in params.items()})
    for way, data in {"unshared": unshared, "shared": DATA, "recomputed": DATA}.items():
        model.recomputes = way == "recomputed"
        found = model.forward_backward(params, data, cross_entropy)[0]
        error = relative_error({name: xp.to_host(x) for name, x in found.items()}, gradient)
        if not error < TOLERANCE:
            raise Wrong(f"{way} gradient off by {error:.2g}")
    return tuned


def exported(model: Any, params: dict[str, Any], backend: str) -> torch.Tensor:
    """The log-probabilities that transformers gives, once the adapter is fused."""
    folder = Path(tempfile.mkdtemp(dir="."))
    model.tuning.save(params, folder)
    run(f"export {folder}/adapters --out {folder}/fused --dtype fp32 --backend {backend}")
    return log_probs_of(with_transformers(folder / "fused"))


def with_lora(reference: Any, params: dict[str, Any]) -> tuple[torch.Tensor, dict[str, Any]]:
    """Log-probabilities and their gradient, with LoRA added to transformers' weights."""
    leaves = {name: torch.tensor(x, requires_grad=True) for name, x in params.items()}
    model_type, weights = json.loads((MODEL / "config.json").read_text())["model_type"], {}
    for path in {name.rsplit(".", 2)[0] for name in params}:
        name = to_transformers(model_type, f"{path}.weight")
        change = 8 * leaves[f"{path}.lora_B.weight"] @ leaves[f"{path}.lora_A.weight"]
        change = change.T if is_transposed(model_type, name) else change
        weights[name] = reference.get_parameter(name) + change
    forward = functools.partial(torch.func.functional_call, reference, weights)
    log_probs = log_probs_of(lambda tokens: forward(tokens, {"use_cache": False}))
    (-log_probs.sum()).backward()
    grads = {n: torch.zeros_like(x) if x.grad is None else x.grad for n, x in leaves.items()}
    return log_probs, {name: x.numpy() for name, x in grads.items()}


def check_split(backends: str, parallel: str, lora_rank: int) -> None:
    """A step on those ranks, against the same step on one torch rank."""
    split, whole = one_step(backends, parallel, lora_rank), one_step("torch", "dp", lora_rank)
    require_close("loss", split["loss"], whole["loss"])
    require_close("gradient", split["grad_norm"] / whole["grad_norm"], 1.0)


@functools.cache
def one_step(backends: str, parallel: str, lora_rank: int) -> dict[str, Any]:
    write_rows("rows.jsonl", [{"prompt": "Name a river.", "completion": "The Nile, say."}] * 2)
    out = f"{backends}-{parallel}-{lora_rank}"
    flags = f"--algo sft --model {MODEL} --data rows.jsonl --steps 1 --batch-size 2 --out {out} "
    flags += f"--lora-rank {lora_rank} --dtype fp32 --device cpu --val-examples 0"
    train_in_threads(backends.split(","), f"{flags} --parallel {parallel}")
    [step] = steps(out)
    return step


def run(line: str) -> None:
    with contextlib.redirect_stderr(io.StringIO()) as said:
        code = command(line.split())
    if code:
        raise (InputError if code == 2 else RuntimeError)(said.getvalue().strip().splitlines()[-1])


def outcome_of(check: Callable[[], None]) -> tuple[str, str]:
    try:
        check()
    except Wrong as error:
        return WRONG, str(error)
    except (InputError, Mismatch) as error:
        return REFUSED, str(error)
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return CRASHES, f"{first_line(error)} ({Path(frame.filename).name}:{frame.lineno})"
    return WORKS, ""


CHECKS = {
    "libraries": compare_libraries,
    "torch": functools.partial(check_backend, "torch"),
    "mlx": functools.partial(check_backend, "mlx"),
    "torch-as-gpu": functools.partial(check_gpu_code, "torch"),
    "mlx-as-gpu": functools.partial(check_gpu_code, "mlx"),
    "pipeline": functools.partial(check_split, "mlx,torch", "pipeline", lora_rank=2),
    "fsdp": functools.partial(check_split, "torch,torch", "fsdp", lora_rank=0),
    "mixed-fsdp": functools.partial(check_split, "mlx,torch", "fsdp", lora_rank=0),
}


def try_architecture(model_type: str, folder: str, pipe: Connection) -> None:
    """In a process of its own."""
    os.chdir(folder)
    os.nice(5)
    resource.setrlimit(resource.RLIMIT_DATA, (LIMIT_BYTES, LIMIT_BYTES))
    torch.set_num_threads(1)
    mx.set_default_device(mx.cpu)
    with contextlib.redirect_stdout(io.StringIO()):
        pipe.send(made := outcome_of(functools.partial(make_model, model_type)))
        for check in CHECKS.values() if made[0] == WORKS else ():
            pipe.send(outcome_of(check))


def outcomes_of(model_type: str) -> dict[str, tuple[str, str]]:
    context, found = multiprocessing.get_context("fork"), {}
    ours, theirs = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        process = context.Process(target=try_architecture, args=(model_type, folder, theirs))
        process.start()
        theirs.close()
        for name in ("model", *CHECKS):
            found[name] = CRASHES, "it died, or ran out of time"
            with contextlib.suppress(EOFError):
                if ours.poll(LIMIT_S):
                    found[name] = ours.recv()
            if found["model"][0] != WORKS:
                break
        process.kill()
        process.join()
    return found


def in_both_libraries() -> list[str]:
    modules = {module.name for module in pkgutil.iter_modules(mlx_lm.models.__path__)}
    kinds = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return [kind for kind in kinds if utils.MODEL_REMAPPING.get(kind, kind) in modules]


def main(model_types: list[str]) -> int:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    # Imported once, and not by each process.
    transformers.AutoTokenizer, transformers.LlamaForCausalLM  # noqa: B018
    tally: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
    for model_type in model_types or in_both_libraries():
        found = outcomes_of(model_type)
        if found["model"][0] != WORKS:
            kind, worst = "transformers does not run the tiny model", "not tried"
        else:
            libraries = found["libraries"][0]
            kinds = {WORKS: "the libraries agree", WRONG: "the libraries disagree"}
            kind = kinds.get(libraries, "mlx-lm does not load what transformers saves")
            ours = [found[name][0] for name in CHECKS if name != "libraries"]
            worst = max(ours, key=[WORKS, REFUSED, CRASHES, WRONG].index)
        tally[kind, worst].append(model_type)
        print(f"{model_type}: {kind}; {worst}", flush=True)
        for name, (outcome, why) in found.items():
            if why and (
                name not in ("mlx-as-gpu", "pipeline", "mixed-fsdp") or why != found["mlx"][1]
            ):
                print(f"    {name}: {outcome}: {why[:250]}", flush=True)
    print()
    for (kind, worst), names in sorted(tally.items()):
        print(f"{kind}; {worst}: {len(names)}\n    {' '.join(names)}")
    return any(worst == WRONG for _, worst in tally)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
