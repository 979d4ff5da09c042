"""Tool calls and reasoning: the prompt for a reply, the reply's grammar, and its parser.

Start with `assistant.py`. Nothing here depends on a backend or on HTTP.
"""

from mlxcluster.lm.replies.assistant import Assistant, Effort, Prompt, Reasoning
from mlxcluster.lm.replies.grammar import Constraints
from mlxcluster.lm.replies.parser import ReplyParser
from mlxcluster.lm.replies.pieces import Call, Piece, merged, text_of, tool_call

__all__ = [
    "Assistant",
    "Call",
    "Constraints",
    "Effort",
    "Piece",
    "Prompt",
    "Reasoning",
    "ReplyParser",
    "merged",
    "text_of",
    "tool_call",
]
