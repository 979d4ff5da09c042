"""Our models with trained-looking weights, and transformers as their oracle."""

import numpy as np

from mlxcluster.arrays.random import Stream
from mlxcluster.lm import LanguageModel, ModelSettings, find_model
from mlxcluster.lm.datum import Datum

PROMPT = [40, 77, 91, 257, 65, 83, 200]
COMPLETIONS = [[50, 60, 70, 257], [99], [31, 32, 33, 34, 35, 36], [257]]


def load(folder, xp, dtype="float32", **settings):
    """A model, and its trainable tensors at step 0."""
    model = LanguageModel(find_model(str(folder)), ModelSettings(**settings), xp, dtype)
    return model, dict(model.tuning.initial(seed=0))


def nudged(xp, params, size=0.1, seed=0):
    def noise(name, x):
        return xp.asarray((Stream(seed, name).uniform(*x.shape) * 2 - 1) * size)

    return {name: x + noise(name, x) for name, x in params.items()}


def as_data(prompt=PROMPT, completions=COMPLETIONS):
    return [Datum.completing(prompt, completion) for completion in completions]


def our_grads(model, params, data=None, loss=lambda x: x.sum(), **options):
    """Of a function of the trained tokens' log-probabilities."""
    found = model.forward_backward(
        params, data or as_data(), lambda log_probs, _: {"loss": loss(log_probs)}, **options
    )
    return {name: model.xp.to_host(grad) for name, grad in found.grads.items()}


def our_log_probs(model, params, prompt=PROMPT, completions=COMPLETIONS, temperature=1.0):
    return np.concatenate(model.at(params).log_probs(as_data(prompt, completions), temperature))


def torch_log_probs(reference, prompt=PROMPT, completions=COMPLETIONS, temperature=1.0):
    """Each completion on its own: no sharing, padding or cache."""
    import torch

    found = []
    for completion in completions:
        logits = reference(torch.tensor([[*prompt, *completion]])).logits[0, len(prompt) - 1 : -1]
        found.append((logits / temperature).log_softmax(-1)[range(len(completion)), completion])
    return torch.cat(found)


def mlx_log_probs(reference, prompt=PROMPT, completions=COMPLETIONS):
    import mlx.core as mx

    found = []
    for completion in completions:
        logits = reference(mx.array([[*prompt, *completion]]))[0, len(prompt) - 1 : -1]
        log_probs = np.array(logits - mx.logsumexp(logits, -1, keepdims=True))
        found.extend(log_probs[range(len(completion)), completion])
    return np.array(found)


def with_transformers(folder, adapter=None):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    for layer in model.modules():
        if hasattr(layer, "padding_idx"):
            layer.padding_idx = None  # The pad token is a real token here.
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter, is_trainable=True)
    return model.eval()


def relative_error(ours, theirs):
    """Between two sets of tensors, each taken as one vector."""
    assert ours.keys() == theirs.keys()
    difference = sum(np.sum((ours[name] - theirs[name]) ** 2) for name in ours)
    return (difference / sum(np.sum(x**2) for x in theirs.values())) ** 0.5


def torch_grads(reference):
    return {
        name.removeprefix("base_model.model.").replace(".default", ""): weight.grad.numpy()
        for name, weight in reference.named_parameters()
        if weight.grad is not None
    }
