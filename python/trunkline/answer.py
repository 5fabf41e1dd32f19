"""`trunkline generate`: answers many questions on one document."""

import json
import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from trunkline import _pretrained
from trunkline.bench.devices import choose_device
from trunkline.bench.files import UsageError, read_text
from trunkline.bench.options import device_name, positive
from trunkline.bench.values import DTYPES

_NEWLINE = re.compile(r"\r\n?|\n")


class Question(NamedTuple):
    line: int
    text: str


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("input").add_argument
    add("--model", required=True, metavar="NAME", help="a name on the Hub, or a folder")
    add("--prompts", required=True, type=Path, metavar="FILE", help="one question on each line")
    add("--prefix-file", type=Path, metavar="FILE", help="the document that precedes each question")
    add("--raw", action="store_true", help="do not apply the model's chat template")

    add = parser.add_argument_group("answers").add_argument
    add("-n", type=positive, default=1, metavar="N", help="answers to each question (default: 1)")
    add("--max-new-tokens", type=positive, default=128, metavar="N", help="default: 128")
    add(
        "--temperature",
        type=_temperature,
        metavar="T",
        help="0 is greedy (default: 0 for one answer, and the model's own for several)",
    )
    add("--seed", type=int, default=0, help="for sampling (default: 0)")

    add = parser.add_argument_group("how").add_argument
    add(
        "--batch-size", type=positive, default=64, metavar="N", help="answers at once (default: 64)"
    )
    add("--device", type=device_name, help="cpu, cuda or cuda:N (default: the best present)")
    add("--dtype", choices=DTYPES, help="default: float32 on the CPU, and bfloat16 on a GPU")


def _temperature(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"expected a number of 0 or more, such as 0.7, not {text!r}")


def _read_questions(path: Path) -> list[Question]:
    lines = enumerate(_NEWLINE.split(read_text(path)), 1)
    questions = [Question(number, line.strip()) for number, line in lines if line.strip()]
    if not questions:
        raise UsageError(f"{path} has no questions. Put one on each line")
    return questions


def _read_document(path: Path | None) -> str:
    if path is None:
        return ""
    if not (text := _NEWLINE.sub("\n", read_text(path)).strip()):
        raise UsageError(f"{path} is empty. For questions alone, leave out --prefix-file")
    return text + "\n\n"


class _Prompts:
    """Tokenizes each prompt whole, since a token may span the end of the document."""

    def __init__(self, options: Namespace, document: str) -> None:
        self.tokenizer = _pretrained.load_tokenizer(options.model)
        self._document = document
        self._is_chat = bool(self.tokenizer.chat_template) and not options.raw

    def __call__(self, question: Question) -> list[int]:
        text = self._document + question.text
        if self._is_chat:
            text = self.tokenizer.apply_chat_template(
                [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
            )
        encoded = self.tokenizer(text, add_special_tokens=not self._is_chat, verbose=False)
        return list(encoded["input_ids"])

    def require_room(self, questions: Sequence[Question], limit: int, options: Namespace) -> None:
        """Finds out before the first answer."""
        longest = max(questions, key=lambda each: len(self.tokenizer.tokenize(each.text)))
        if (length := len(self(longest))) + options.max_new_tokens > limit:
            raise UsageError(
                f"{options.prompts}, line {longest.line}: the prompt has {length:,} tokens and "
                f"--max-new-tokens is {options.max_new_tokens:,}, but {options.model} takes "
                f"{limit:,} in all. Shorten the text or the answers"
            )


class _Ticker:
    """A streamer that shows how far a batch has come."""

    def __init__(self, progress: Any) -> None:
        self._progress, self._tokens = progress, 0

    def put(self, _: object) -> None:
        self._progress.set_postfix_str(
            f"token {self._tokens}" if self._tokens else "reading the prompts", refresh=False
        )
        self._progress.update(0)
        self._tokens += 1

    def end(self) -> None:
        self._progress.set_postfix_str("", refresh=False)


class _Answerer:
    def __init__(self, options: Namespace, model: Any, prompts: _Prompts) -> None:
        from trunkline.integrations.transformers import PromptCache

        self._model, self._prompts = model, prompts
        ends = model.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), prompts.tokenizer.eos_token_id]
        self._ends = sorted(set(ends) - {None})
        samples = options.n > 1 or bool(options.temperature)
        self._arguments = {
            "cache": PromptCache(),
            "max_new_tokens": options.max_new_tokens,
            "max_length": None,
            "do_sample": samples,
            "num_beams": 1,
            "num_return_sequences": 1,
            "eos_token_id": self._ends or None,
            "pad_token_id": self._ends[0] if self._ends else 0,
        } | ({"temperature": options.temperature} if options.temperature else {})

    def __call__(self, questions: Sequence[Question], progress: Any) -> Iterator[dict[str, Any]]:
        import torch

        from trunkline.integrations.transformers import generate

        prompts = {each: torch.tensor(self._prompts(each)) for each in set(questions)}
        width = max(map(len, prompts.values()))
        # A repetition penalty counts the padding too, so that is a token which the prompt has.
        ids = torch.stack([prompts[each][:1].repeat(width) for each in questions])
        mask = torch.zeros_like(ids)
        for row, question in enumerate(questions):
            start = width - len(prompts[question])
            ids[row, start:], mask[row, start:] = prompts[question], 1
        device = self._model.device
        arguments = self._arguments | {"attention_mask": mask.to(device)}
        try:
            rows = generate(self._model, ids.to(device), streamer=_Ticker(progress), **arguments)
        except (torch.OutOfMemoryError, MemoryError):
            raise UsageError(f"{device} is out of memory. Lower --batch-size") from None
        except (ValueError, TypeError) as error:
            raise UsageError(str(error)) from None
        for tokens in rows[:, width:].tolist():
            length = next((i for i, token in enumerate(tokens) if token in self._ends), len(tokens))
            yield {
                "text": self._prompts.tokenizer.decode(tokens[:length], skip_special_tokens=True),
                "tokens": length,
                "finish_reason": "stop" if length < len(tokens) else "length",
            }


def answer(options: Namespace) -> int:
    if options.n > 1 and options.temperature == 0:
        raise UsageError(f"--temperature 0 would give -n {options.n} equal answers")
    questions, document = _read_questions(options.prompts), _read_document(options.prefix_file)
    _pretrained.require_transformers()
    import torch

    device = choose_device(options.device)
    config, prompts = _pretrained.load_config(options.model), _Prompts(options, document)
    if limit := _pretrained.longest_sequence(config):
        prompts.require_room(questions, limit, options)
    dtype = options.dtype or _pretrained.default_dtype(device)
    model = _pretrained.load_model(options.model, config, device, dtype)
    answerer = _Answerer(options, model, prompts)
    torch.manual_seed(options.seed % 2**64)
    total = len(questions) * options.n
    with tqdm(total=total, unit="answer", miniters=0, mininterval=0.5, smoothing=0) as progress:
        for start in range(0, total, options.batch_size):
            stop = min(start + options.batch_size, total)
            places = [divmod(row, options.n) for row in range(start, stop)]
            batch = [questions[number] for number, _ in places]
            results = zip(batch, places, answerer(batch, progress), strict=True)
            lines = [
                json.dumps({"line": line, "prompt": text, "sample": sample} | result)
                for (line, text), (_, sample), result in results
            ]
            with tqdm.external_write_mode():
                print(*lines, sep="\n", flush=True)
            progress.update(len(lines))
    return 0
