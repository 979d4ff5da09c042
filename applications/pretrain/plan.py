"""Pretraining: the mean cross-entropy of every next token in running text."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from applications.common import LanguageWorkload, absolute, describe, fingerprints
from applications.pretrain.settings import FRESH_LR, PRETRAINED_LR, PretrainSettings
from mlxcluster.arrays import Backend, Host
from mlxcluster.data.corpus import Corpus, load_corpus
from mlxcluster.data.dataset import SAMPLE
from mlxcluster.data.rows import spread
from mlxcluster.errors import InputError, did_you_mean
from mlxcluster.lm import ModelSettings, ModelSource, Tokenizer, find_model
from mlxcluster.lm.chat import all_trained
from mlxcluster.lm.datum import Datum, cross_entropy
from mlxcluster.models import byte_tokens, mixtral
from mlxcluster.models.classifiers import CLASSIFIERS
from mlxcluster.models.factory import Factory
from mlxcluster.models.language import BUILT_IN, Defined, Language, built_in, stored_mixtral
from mlxcluster.models.pretrained import Pretrained, outline
from mlxcluster.models.segments import SegmentedModel
from mlxcluster.training.application import Plan
from mlxcluster.training.checkpoints import pin

log = logging.getLogger(__name__)

_ALL_WEIGHTS = ModelSettings(lora_rank=0)


class Tokens(NamedTuple):
    encode: Callable[[str], Host]
    decode: Callable[[list[int]], str]
    end: int


def plan(given: PretrainSettings) -> Plan:
    name, source = given.model.lower(), None
    tokens = Tokens(byte_tokens.encode, byte_tokens.decode, byte_tokens.END)
    made: Language | Factory | None = None
    if factory := Factory.named(given.model):
        name, made = factory.path.stem, factory
    elif name in BUILT_IN:
        made = built_in(name, given.seq_len, given.seed)
    else:
        source = _find(given)
        name, tokens = source.name, _tokens(source)
        # Our own Mixtral has a balancing loss, and experts that `ep` can place.
        if given.parallel == "ep" or not mixtral.unsupported(source.config, given.seq_len):
            made = stored_mixtral(source, given.seq_len)

    text, column = given, given.text_column
    if given.data is None:
        text, column = replace(given, data=str(SAMPLE)), column or "prompt"
    train, held_out = load_corpus(text, column, tokens.encode, tokens.end, given.seq_len)
    rows = spread(len(held_out), given.val_examples)
    if given.val_examples and not rows:
        log.warning("No text is held out, so nothing will be validated. That needs more of it.")
    usual_lr = (PRETRAINED_LR if source else FRESH_LR)[given.optimizer]
    settings = replace(
        given,
        model=source.reference if source else str(factory or name),
        data=absolute(given.data),
        lr=usual_lr if given.lr is None else given.lr,
    )

    def build(xp: Backend, dtype: str) -> LanguageWorkload:
        language, seq_len = made, given.seq_len
        if source:
            pin(Path(source.reference))
            language = language or Pretrained(
                source, _ALL_WEIGHTS, cross_entropy, xp, dtype, tokens=seq_len, seed=given.seed
            )
        if isinstance(language, Factory):
            own = language.language_model(xp, given.seed, seq_len, byte_tokens.VOCABULARY)
            language = Defined(own, byte_tokens.save_tokenizer)
        assert language
        return LanguageWorkload(
            language,
            xp,
            dtype,
            given.seed,
            lambda examples: _data(train, examples),
            lambda examples: _data(held_out, [rows[i] for i in examples]),
        )

    model: SegmentedModel | Factory
    if made is None:
        assert source
        model = outline(source, ModelSettings(lora_rank=0), given.seq_len)
    else:
        model = made if isinstance(made, Factory) else made.model
    weights = {"the model": source.fingerprint} if source else {}
    return Plan(
        settings=settings,
        model_name=name,
        examples=len(train),
        examples_per_step=settings.batch_size,
        per_step_flag="--batch-size",
        updates_per_step=1,
        validation_examples=len(rows),
        fingerprints=fingerprints(model, train.fingerprint) | weights,
        summary={
            "Model": given.model if isinstance(model, Factory) else describe(given.model, model),
            "Data": f"{given.data or 'the bundled sample (model-written)'}: {len(train)} "
            f"training and {len(rows)} held-out sequences of {given.seq_len} tokens",
        },
        step_summary=f"{settings.batch_size} sequences",
        preview={"Text": tokens.decode(train.windows([0])[0, :-1].tolist())},
        build=build,
        model=model if isinstance(model, SegmentedModel) else None,
    )


def _data(corpus: Corpus, examples: Sequence[int]) -> list[Datum]:
    return [all_trained(window) for window in corpus.windows(examples).tolist()]


def _find(given: PretrainSettings) -> ModelSource:
    if (name := given.model.lower()) in CLASSIFIERS:
        raise InputError(f"{name} classifies images. Pass --algo classify.")
    try:
        source = find_model(given.model)
    except InputError as error:
        raise InputError(f"{error}{did_you_mean(name, [*BUILT_IN, *CLASSIFIERS])}") from error
    if source.context_tokens and given.seq_len > source.context_tokens:
        raise InputError(
            f"{source.name} holds {source.context_tokens} tokens. Pass a --seq-len up to that."
        )
    return source


def _tokens(source: ModelSource) -> Tokens:
    tokenizer = Tokenizer(source)
    if not tokenizer.end_tokens:
        raise InputError(f"{source.name} has no end token. Add eos_token_id to its config.json.")
    return Tokens(
        lambda text: np.array(tokenizer.encode_text(text), np.int32),
        tokenizer.show,
        min(tokenizer.end_tokens),
    )
