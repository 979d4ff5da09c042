"""A job's environment variables: those that its sender passes on, and the worker's safe ones.

The worker's are chosen by an allowlist, since a secret can have any name.
"""

import os
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from mlxcluster.errors import InputError
from mlxcluster.passwords import masked, masked_url

# On a worker: more of its variables that its jobs get, as names or patterns between commas.
SHARED = "MLXCLUSTER_SHARE_ENV"

_SAFE = re.compile(
    r"""
    # The system
      PATH | HOME | USER | LOGNAME | SHELL | HOSTNAME | TERM | TZ | TMPDIR | TEMP | TMP
    | LANG | LANGUAGE | LC_.* | XDG_.* | NO_COLOR | DISPLAY | __CF_USER_TEXT_ENCODING
    # Windows
    | SYSTEM(ROOT|DRIVE) | WINDIR | COMSPEC | PATHEXT | OS | COMPUTERNAME | HOME(DRIVE|PATH)
    | USER(NAME|DOMAIN|PROFILE) | (LOCAL)?APPDATA | (COMMON)?PROGRAM(DATA|FILES.*|W6432)
    | PROCESSOR_.* | NUMBER_OF_PROCESSORS
    # The network
    | (HTTPS?|ALL|NO)_PROXY | SSL_CERT_(FILE|DIR) | (REQUESTS|CURL)_CA_BUNDLE
    # Interpreters, compilers and where their libraries are
    | PYTHON.* | VIRTUAL_ENV | CONDA_(PREFIX|DEFAULT_ENV|EXE) | PYENV_.* | (PIP|UV)_.* | JAVA_HOME
    | (DY)?LD_.* | LIBRARY_PATH | CPATH | PKG_CONFIG_PATH | CC | CXX | (C|CXX|LD)FLAGS
    | SDKROOT | DEVELOPER_DIR | MALLOC_.*
    # Devices, threads and frameworks
    | (CUDA|CUDNN|CUBLAS|NVIDIA|NCCL|GLOO|ROCM|ROCR|HIP|HSA|MTL|METAL)_.*
    | (OMP|KMP|MKL|OPENBLAS|VECLIB|NUMEXPR)_.*
    | (MLX|TORCH|TORCHINDUCTOR|PYTORCH|TRITON|JAX|XLA)_.*
    | TF_(?!VAR_|CLI_).*  # TensorFlow's, without Terraform's
    | (HF|HUGGINGFACE|TRANSFORMERS|TOKENIZERS|WANDB)_.* | NLTK_DATA | MPLBACKEND | OPENAI_BASE_URL
    # Ours
    | MLXCLUSTER_(BACKEND|TRANSPORT|ENCRYPT|.*TIMEOUT|MAX_MEMORY|AWDL|QUEUE|FINGERPRINT|SSH)
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Names that the allowlist matches, but that look like secrets.
_SECRET = re.compile(r"KEY|TOKEN(?!IZER)|SECRET|PASS|CREDENTIAL|AUTH|HEADERS", re.IGNORECASE)
_SET_BY_THE_QUEUE = re.compile(
    r"(LOCAL_|GROUP_)?RANK|(LOCAL_)?WORLD_SIZE|(PET_)?(MASTER_ADDR|MASTER_PORT|NODE_RANK|NNODES)"
    r"|PWD|MLXCLUSTER_(TOKEN|JOB_ID|ATTEMPT)"
)


def inherited(environment: Mapping[str, str]) -> dict[str, str]:
    """What a job gets of its worker's `environment`."""
    shared = environment.get(SHARED, "").replace(",", " ").split()
    return {
        name: value
        for name, value in environment.items()
        if _is_safe(name, value) or any(fnmatchcase(name, pattern) for pattern in shared)
    }


def passed_on(entries: Iterable[str]) -> dict[str, str]:
    """From NAME=VALUE, or NAME for the value that it has in this process."""
    variables = {}
    for entry in entries:
        name = name_in(entry)
        _, has_value, value = entry.partition("=")
        if not has_value and name not in os.environ:
            raise InputError(f"--env {name} is not set here. Set it, or pass {name}=VALUE.")
        variables[name] = value if has_value else os.environ[name]
    return variables


def entries_of(variables: Mapping[str, object]) -> list[str]:
    """None stands for the value in this process."""
    return [name if value is None else f"{name}={value}" for name, value in variables.items()]


def name_in(entry: str) -> str:
    name = entry.partition("=")[0]
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or "\0" in entry:
        # It is not quoted, since it may be the secret itself.
        raise InputError("--env takes NAME or NAME=VALUE, with a name of letters, digits and _.")
    if _SET_BY_THE_QUEUE.fullmatch(name):
        raise InputError(f"--env cannot set {name}, which the queue gives to each process.")
    return name


def _is_safe(name: str, value: str) -> bool:
    mask = masked_url if name.upper().endswith("_PROXY") else masked  # Its URL needs no scheme.
    return bool(_SAFE.fullmatch(name)) and not _SECRET.search(name) and mask(value) == value
