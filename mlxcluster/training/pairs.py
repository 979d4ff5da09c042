"""Encoding preferences: two sequences that share their prompt, token for token."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mlxcluster.data import Example
from mlxcluster.errors import InputError
from mlxcluster.lm.chat import common_length
from mlxcluster.lm.datum import Datum
from mlxcluster.lm.template import Chat
from mlxcluster.lm.tokenizer import TooLong
from mlxcluster.training.answers import AnswerEncoder
from mlxcluster.training.prompts import context_of, with_system_prompt


@dataclass(frozen=True)
class Pair:
    example: Example
    chosen: Datum
    rejected: Datum

    @property
    def data(self) -> tuple[Datum, Datum]:
        return self.chosen, self.rejected

    @property
    def sequences(self) -> Sequence[Sequence[int]]:
        return self.chosen.tokens, self.rejected.tokens


class PairEncoder:
    """Each answer is encoded as for SFT. A pair is skipped if either would be."""

    def __init__(self, answers: AnswerEncoder) -> None:
        self._answers, self._prompts, self.tally = answers, answers.prompts, answers.tally
        self.longest_answer = 0  # In tokens, so far.

    def __call__(self, example: Example) -> Pair | None:
        try:
            data = self._of_chats(example) if example.text is None else self._of_text(example)
        except TooLong:
            self.tally.add(f"Rows that do not fit in {self._answers.limits} are skipped", example)
            return None
        if not data:
            return None
        chosen, rejected = data
        if chosen.tokens == rejected.tokens:
            self.tally.add("Pairs whose two answers are the same tokens are skipped", example)
            return None
        # The prompt's last token may merge with the first of just one answer.
        shared = min(chosen.start, rejected.start, common_length(chosen.tokens, rejected.tokens))
        self.longest_answer = max(self.longest_answer, *(len(x.tokens) - shared for x in data))
        return Pair(example, _trained_from(chosen, shared), _trained_from(rejected, shared))

    def nothing_fits(self) -> InputError:
        return InputError(
            f"No training row has two different answers that fit in {self._answers.limits}. "
            "Check the two columns, --max-prompt-tokens and --max-tokens."
        )

    def _of_chats(self, example: Example) -> list[Datum]:
        prompts = self._prompts
        prompt = with_system_prompt(example.prompt_messages, prompts.system_prompt)
        data = self._answering(prompt, example)
        if len({tuple(datum.tokens[: datum.start]) for datum in data}) > 1:
            # A long prompt may have been cut to make room for each answer. Both get one cut.
            longest = max(len(datum.tokens) - datum.start for datum in data)
            room = min(prompts.limit, context_of(prompts.chats.source) - longest)
            data = self._answering(prompts.fit(prompt, example, room)[0], example)
        return data

    def _answering(self, prompt: Chat, example: Example) -> list[Datum]:
        data = []
        for answer in (example.messages[example.context :], example.rejected or []):
            found = self._answers(
                replace(example, messages=[*prompt, *answer], context=len(prompt))
            )
            if not found:
                return []
            if len(found.data) > 1:
                self.tally.add(
                    "Pairs with an answer of several turns, whose history is rewritten by the "
                    "template or cut, are skipped",
                    example,
                )
                return []
            data += found.data
        return data

    def _of_text(self, example: Example) -> list[Datum]:
        """Text with an implicit prompt has no roles, and so gets no template."""
        assert example.text and example.rejected
        answers = example.messages[-1]["content"], example.rejected[0]["content"]
        documents = []
        for text in (example.text, *(example.text + answer for answer in answers)):
            if not (found := self._answers(replace(example, text=text))):
                return []
            documents.append(found.data[0].tokens)
        prompt, *wholes = documents
        start = max(1, min(common_length(prompt[:-1], whole) for whole in wholes))
        if start > self._prompts.limit:
            raise TooLong
        most = self._answers.max_tokens
        if most and max(map(len, wholes)) > start + most:
            self.tally.add(f"Answers over --max-tokens {most} lose their end", example)
        return [Datum.completing(whole[:start], whole[start:][:most]) for whole in wholes]


def _trained_from(datum: Datum, start: int) -> Datum:
    mask = [False] * start + [True] * (datum.start - start) + datum.loss_mask[datum.start :]
    return Datum(datum.tokens, mask, start)
