"""What git ignores stays home. The oracle is what `git add` takes."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from mlxcluster.cli.inputs import pack
from mlxcluster.cluster.shipping.bundle import FileBundle
from mlxcluster.errors import InputError
from mlxcluster.jobs import files
from tests.support import needs_posix
from tests.support.disks import write
from tests.support.git import git

pytestmark = [needs_posix, pytest.mark.usefixtures("jobs")]

RULES = {
    ".gitignore": "*.pem\n/src/top.txt\nbuild/\n# a comment\n\n*.log  \n",
    "src/.gitignore": "!wanted.log\nlib/one.txt\n",
    "src/lib/.gitignore": "/local.*\n*.tmp\n",
    "src/a [b]/.gitignore": "é.txt\n",
}
FILES = [
    *["main.py", "key.pem", "top.txt", "wanted.log", "other.log", "build/x", "build/y", "x.tmp"],
    *["lib/top.txt", "lib/one.txt", "lib/local.py", "lib/deep/local.py", "lib/deep/x.tmp"],
    *["lib/deep/key.pem", "a [b]/é.txt", "a [b]/line\nbreak", "é.txt"],
]


def of_script(path="src/main.py"):
    (bundle := FileBundle()).add_script(path, Path(path))
    return bundle


def of_folder(path):
    (bundle := FileBundle()).add_folder(Path(path).resolve(), "work")
    return bundle


def sent(bundle):
    return {file.relative_to(Path.cwd()).as_posix() for file in bundle.files.values()}


@pytest.mark.parametrize("is_repository", [True, False])
def test_what_is_sent_is_what_git_would_add(is_repository):
    write(RULES | {f"src/{name}": "" for name in FILES})
    git("init")
    git("add src")
    added = {x for x in git("ls-files -z").split("\0")[:-1] if not x.endswith(".gitignore")}
    shutil.rmtree(".git")
    if is_repository:
        git("init")
    for bundle in (of_script(), of_folder("src")):
        assert sent(bundle) == added
        [line] = bundle.left_out()
        assert f"{len(FILES) - len(added)} files ignored by git (" in line
    assert len(added) == 7


def test_the_index_private_rules_and_inner_repositories_count(monkeypatch):
    names = ["main.py", "tracked.pem", "mine.txt", "global.txt", "inner/a", "inner/b", "gone/c"]
    write({f"src/{name}": "" for name in names})
    write({".gitignore": "*.pem\ngone/", "src/inner/.gitignore": "b", "rules": "global.txt"})
    for folder in (".", "src/inner", "src/gone"):
        git(f"init {folder}")
    git(f"config core.excludesFile {Path('rules').resolve()}")
    git("add -f src/tracked.pem")
    write({".git/info/exclude": "mine.txt"})
    monkeypatch.setenv("GIT_DIR", str(Path("src/gone/.git").resolve()))
    assert sent(of_script()) == {"src/main.py", "src/tracked.pem", "src/inner/a"}


@pytest.mark.parametrize("is_repository", [True, False])
def test_an_exception_sends_what_it_names_and_no_more(is_repository):
    names = ["main.py", "a.csv", "b.csv", "data/rows", "data/key.pem"]
    write({f"src/{name}": "" for name in names})
    write({".gitignore": "*.pem\n*.csv\ndata/", "src/.mlxclusterignore": "!/a.csv\n!data/"})
    Path("src/alias").symlink_to("data/key.pem")
    if is_repository:
        git("init")
    assert sent(of_script()) == {"src/main.py", "src/a.csv", "src/data/rows"}


@pytest.mark.parametrize("is_repository", [True, False])
def test_an_ignored_folder_goes_only_if_it_is_named(is_repository):
    write({f"scratch/job/{name}": "" for name in ("main.py", "notes", "key.pem")})
    write({".gitignore": "*.pem\nscratch/"})
    if is_repository:
        git("init")
    both = {"scratch/job/main.py", "scratch/job/notes"}
    assert sent(of_folder("scratch/job")) == both
    bundle = of_script("scratch/job/main.py")
    assert sent(bundle) == {"scratch/job/main.py"}
    assert "2 files ignored by git (key.pem, notes)" in bundle.left_out()[0]
    write({"scratch/job/.mlxclusterignore": "!notes"})
    assert sent(of_script("scratch/job/main.py")) == both


@pytest.mark.parametrize("is_repository", [True, False])
def test_a_folder_of_data_goes_without_what_is_ignored_in_it(is_repository):
    kept = {"data/rows.csv", "data/.zattrs", "data/runs/1.csv"}
    write(dict.fromkeys([*kept, "data/key.pem", "data/deep/.env", "keys/a.pem", "keys/.keep"], ""))
    write({".gitignore": "*.pem\n.env\ndata/"})
    Path("data/alias").symlink_to("key.pem")
    if is_repository:
        git("init")
        assert ".git/HEAD" in sent(files.pack(None, [".git"], pytest.fail))
    bundle = files.pack(None, ["data"], pytest.fail)
    assert sent(bundle) == kept
    assert "3 files ignored by git (" in bundle.left_out()[0]

    with pytest.raises(InputError, match=r"--input keys would be empty.*a\.pem.*!\*"):
        files.pack(None, ["keys"], pytest.fail)
    write({"keys/.mlxclusterignore": "!*"})
    assert "keys/a.pem" in sent(files.pack(None, ["keys"], pytest.fail))


def test_a_model_and_data_go_though_ignored_but_not_a_secret_beside_them():
    needed = {f"model/{x}" for x in ("config.json", "model.safetensors", "tokenizer.json")}
    needed |= {"model/emoji.json", "data/train.jsonl"}
    secret = ["model/credentials.json", "model/adapters/key.pem", "data/key.pem", "data/.env"]
    write(dict.fromkeys([*needed, *secret], "{}"))
    write({".gitignore": "*.json\n!emoji.json\n*.jsonl\n*.safetensors\n*.pem\n.env\nmodel/"})
    git("init")
    bundle = pack({"model": "model", "data": "data"})
    assert {os.path.relpath(file) for file in bundle.files.values()} == needed
    assert "2 files ignored by git (credentials.json, adapters/key.pem)" in bundle.left_out()[0]


def test_ignored_modules_stay_home_and_a_needed_one_is_named(monkeypatch):
    optional = "import lib\ntry:\n    import local\nexcept ImportError:\n    pass"
    write({"own.py": optional, "local.py": "", "lib/__init__.py": "", "lib/keys.py": ""})
    write({".gitignore": "local.py\nkeys.py\nown.py"})
    git("init")
    bundle = pack({"reward": ["own.py:score"]})
    assert sent(bundle) == {"own.py", "lib/__init__.py"}
    assert "2 files ignored by git (lib/keys.py, local.py)" in bundle.left_out()[0]
    (bundle := FileBundle()).add_modules(Path("lib").resolve(), "modules")
    assert sent(bundle) == {"lib/__init__.py"}

    write({"own.py": "import local"})
    monkeypatch.setitem(sys.modules, "local", sys)
    for attempt in (
        lambda: pack({"reward": ["own.py:score"]}),
        lambda: of_script("own.py"),
        lambda: FileBundle().add_modules(Path("local.py").resolve(), "modules"),
    ):
        with pytest.raises(InputError, match=r"imports .*local\.py.*add !local\.py to"):
            attempt()
    write({".mlxclusterignore": "!local.py"})
    assert sent(pack({"reward": ["own.py:score"]})) == {"own.py", "local.py"}


@pytest.mark.parametrize("fault", ["no git", "damaged index"])
def test_where_git_cannot_answer_nothing_is_sent(monkeypatch, fault):
    write({"src/main.py": ""})
    git("init")
    if fault == "no git":
        monkeypatch.setenv("PATH", "")
    else:
        write({".git/index": "damaged"})
    with pytest.raises(InputError, match="git cannot say what it ignores"):
        of_script()
