import pytest

from applications.grpo.settings import GrpoSettings
from mlxcluster.errors import InputError
from mlxcluster.settings import read_yaml, to_yaml


@pytest.fixture
def read(tmp_path):
    def settings(content):
        path = tmp_path / "run.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return GrpoSettings.merge(GrpoSettings.check(read_yaml(path), path.name))

    return settings


def test_settings_survive_their_own_file(read):
    settings = GrpoSettings(
        lr=1e-5, reward=("length:0.5", "a b.py:f"), system_prompt="null", local="3", data="no"
    )
    assert read(to_yaml(settings.to_dict())) == settings
    assert read(to_yaml(GrpoSettings(system_prompt="").to_dict())).system_prompt == ""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_type_it(read, encoding):
    text = "# mine\r\nLR: 1e-4\r\n\r\nmax-tokens: '32'\r\nreward: length\r\ndtype: FP32\r\n"
    text += "system_prompt: No\r\nmask_truncated: yes\r\n"
    assert read(text.encode(encoding)) == GrpoSettings(
        lr=1e-4,
        max_tokens=32,
        reward=("length",),
        dtype="fp32",
        system_prompt="No",
        mask_truncated=True,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("group_sise: 4", "no setting 'group_sise'. Did you mean group_size?"),
        ("group_size: 1", "run.yaml: group_size must be at least 2"),
        ("steps: 2.5", "steps must be a whole number"),
        ("lr: nan", "lr must be a finite number"),
        ("seed:", "seed must be a single value"),
        ("loss: ppo", "one of dapo, grpo, dr_grpo"),
        ("lr: 1\nseed: 1\nlr: 2", "line 3: lr is set twice"),
        ("seed: 1\nprompt_template: {body}", "a value or a list of values (line 2)"),
        ("seed: 1\n\tlr: 2", "line 2 is not valid YAML"),
        ("- lr", "setting: value"),
        ("format: 2", "Upgrade mlxcluster"),
        ("steps: 2\nepochs: 1", "exclude each other"),
        ("lr: !!python/object/apply:os.getpid []", "lr must be a single value"),
        pytest.param("#" * (2 << 20), "over 1 MiB", id="huge"),
    ],
)
def test_a_bad_file_is_explained(read, text, message):
    with pytest.raises(InputError) as error:
        read(text)
    assert message in str(error.value)


def test_a_later_layer_replaces_what_it_contradicts():
    saved = {"steps": 5, "local": "mlx,torch", "lr": 0.1}
    merged = GrpoSettings.merge(saved, {"epochs": 2.0, "backend": "torch"})
    assert (merged.steps, merged.epochs, merged.local, merged.lr) == (None, 2, None, 0.1)
