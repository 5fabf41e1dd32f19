"""Errors in the words of the call that was made, where it shares the checks of a paged call."""

import re


class _Rewording:
    """A context manager that replaces words in the message of a bad argument."""

    def __init__(self, words: dict[str, str]) -> None:
        self._words = words

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, (TypeError, ValueError)):
            pattern = "|".join(map(re.escape, self._words))
            error.args = (re.sub(pattern, lambda word: self._words[word[0]], str(error)),)


# Here a missing or extra axis is the first. Changing the second would pass the checks and
# give a wrong result: a sequence for each token, or only a sequence's first token.
DENSE_NAMES = _Rewording(
    {
        "k_cache": "k",
        "v_cache": "v",
        "k_rope_cache": "k_rope",
        "seq_lens": "seqused_k",
        "pages, page_size": "batch, seq",
        "x[:, None]": "x[None]",
        "x[:, 0]": "x[0]",
    }
)
SEQUENCE_NAMES = _Rewording(
    {"k_cache": "the cache", "qk_dim": "head_dim", "x[:, None]": "x[None]", "x[:, 0]": "x[0]"}
)
