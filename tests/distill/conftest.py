import pytest

from tests.support import tiny_models
from tests.support.runs import write_rows

ROWS = [{"prompt": f"Sum {i}: " + "la " * (i % 3), "completion": f"{i}"} for i in range(30)]


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    """Of another shape than the student, with a more padded embedding."""
    sizes = {"hidden_size": 64, "intermediate_size": 512, "num_hidden_layers": 3}
    folder = tmp_path_factory.mktemp("teacher")
    return tiny_models.build("llama", folder, vocab_size=tiny_models.VOCABULARY + 64, **sizes)


@pytest.fixture
def flags(tiny, teacher, tmp_path, monkeypatch):
    """With plain SGD, the weights show the gradient's scale."""
    monkeypatch.chdir(tmp_path)
    write_rows("rows.jsonl", ROWS)
    return (
        f"--algo distill --model {tiny('llama')} --teacher {teacher} --data rows.jsonl --steps 2 "
        "--prompts-per-step 2 --group-size 3 --max-tokens 5 --temperature 0.8 --val-examples 2 "
        "--optimizer sgd --lr 0.05 --max-grad-norm 0 --dtype fp32 --device cpu --lora-rank 2"
    )
