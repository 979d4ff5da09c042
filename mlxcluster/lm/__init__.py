"""Causal language models on any backend: load, prompt, sample, score, tune and save."""

from mlxcluster.inference.generate import Sampling
from mlxcluster.lm.chat import ChatEncoder
from mlxcluster.lm.model import LanguageModel
from mlxcluster.lm.predictor import Predictor, load_predictor
from mlxcluster.lm.settings import ChatSettings, ModelSettings
from mlxcluster.lm.source import ModelSource, find_model
from mlxcluster.lm.tokenizer import Tokenizer

__all__ = [
    "ChatEncoder",
    "ChatSettings",
    "LanguageModel",
    "ModelSettings",
    "ModelSource",
    "Predictor",
    "Sampling",
    "Tokenizer",
    "find_model",
    "load_predictor",
]
