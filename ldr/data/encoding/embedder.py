"""A folder of transformers or sentence-transformers, run as a frozen encoder of texts."""

import hashlib
import json
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from torch import Tensor
from torch.nn.functional import normalize

from ldr.errors import LDRError, listing

UNIT = 2**15 - 1
"""The length of every embedding, whose elements are whole numbers."""

_BATCH_TOKENS = {"cpu": 1 << 10, "cuda": 1 << 14}
_TOKENISED_TEXTS = 1 << 13
_REMEMBERED_NUMBERS = 1 << 28
_USUAL_TOKENS, _NO_LIMIT = 512, 1 << 30

# By sentence-transformers' present and earlier name; of one text's [tokens, width].
_POOLINGS: dict[tuple[str, str], Callable[[Tensor], Tensor]] = {
    ("cls", "cls_token"): lambda x: x[0],
    ("max", "max_tokens"): lambda x: x.amax(0),
    ("mean", "mean_tokens"): lambda x: x.mean(0),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"): lambda x: x.sum(0) / len(x) ** 0.5,
    ("weightedmean", "weightedmean_tokens"): lambda x: (
        x.flip(0).cumsum(0).sum(0) / (len(x) * (len(x) + 1) / 2)
    ),
    ("lasttoken", "lasttoken"): lambda x: x[-1],
}


class Embedder:
    """Gives a text the same embedding, to the bit, in any batch.

    Rows are recognised by digests of their inputs, when a run resumes or `adapt` is given them
    again. In float32 the last bits would depend on the batch, so it runs in float64 and rounds.
    """

    def __init__(self, folder: Path, name: str) -> None:
        try:
            self._poolings = _poolings(folder)
            self._tokenizer, self._model = _read(folder)
            given = _json(folder / "sentence_bert_config.json")
        except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
            raise LDRError(
                f"Cannot load the text encoder {name!r}, which needs safetensors weights and no "
                f"code of its own.\n{error}"
            ) from error
        config = self._model.config
        limits = self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 0)
        limit = min((x for x in limits if 0 < x < _NO_LIMIT), default=_USUAL_TOKENS)
        self._most_tokens = given.get("max_seq_length") or limit
        self._lower_case = given.get("do_lower_case", False)
        self._known: dict[bytes, NDArray[np.int16]] = {}
        self._lock = threading.Lock()
        if torch.cuda.is_available():
            self._model.to(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())

    def __call__(self, texts: Sequence[str]) -> NDArray[np.int16]:
        """[texts, width]. Recent texts are remembered, since a run reads its rows many times."""
        keys = [hashlib.blake2b(text.encode(), digest_size=16).digest() for text in texts]
        with self._lock:
            known = self._known
            new = {key: text for key, text in zip(keys, texts, strict=True) if key not in known}
            order = sorted(new, key=lambda key: len(new[key]))
            for start in range(0, len(order), _TOKENISED_TEXTS):
                some = order[start : start + _TOKENISED_TEXTS]
                for place, embedding in self._embed([new[key] for key in some]):
                    known[some[place]] = embedding
            found = np.stack([known[key] for key in keys])
            excess = len(known) - _REMEMBERED_NUMBERS // found.shape[1]
            for key in list(islice(known, max(excess, 0))):
                del known[key]
        return found

    @torch.no_grad()
    def _embed(self, texts: list[str]) -> Iterator[tuple[int, NDArray[np.int16]]]:
        """By place. Texts of like length share a batch, which is padded only to its longest."""
        texts = [text.lower() for text in texts] if self._lower_case else texts
        tokens = self._tokenizer(texts, truncation=True, max_length=self._most_tokens)["input_ids"]
        pad, device = self._tokenizer.pad_token_id or 0, self._model.device
        tokens = [ids or [pad] for ids in tokens]  # a tokenizer may drop every character
        waiting = sorted(range(len(texts)), key=lambda place: -len(tokens[place]))
        while waiting:
            longest = len(tokens[waiting[0]])
            size = max(_BATCH_TOKENS[device.type] // longest, 1)
            batch, waiting = waiting[:size], waiting[size:]
            lengths = [len(tokens[place]) for place in batch]
            ids = torch.tensor([(tokens[place] + [pad] * longest)[:longest] for place in batch])
            mask = (torch.arange(longest) < torch.tensor(lengths)[:, None]).long()
            states = self._model(input_ids=ids.to(device), attention_mask=mask.to(device))[0]
            pooled = [
                torch.cat([pool(state[:length]) for pool in self._poolings])
                for state, length in zip(states, lengths, strict=True)
            ]
            whole = (UNIT * normalize(torch.stack(pooled), eps=1e-300)).round().short()
            yield from zip(batch, whole.cpu().numpy(), strict=True)


def _read(folder: Path) -> tuple[Any, Any]:
    """The tokenizer and the model; of one that also has a decoder, the encoder alone."""
    import transformers

    safely: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
    # Weights that the folder lacks are drawn at random, which must not move the user's generator.
    with _quietly(), torch.random.fork_rng(devices=[]):
        config = transformers.AutoConfig.from_pretrained(folder, **safely)
        encodes = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        kind = transformers.AutoModelForTextEncoding if encodes else transformers.AutoModel
        model, report = kind.from_pretrained(
            folder,
            use_safetensors=True,
            dtype=torch.float64,
            attn_implementation="eager",  # a config could otherwise name a kernel to download
            output_loading_info=True,
            **safely,
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **safely)
    if lacking := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise ValueError(f"It lacks the weights {listing(lacking, 3)}.")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("It lacks its tokenizer's vocabulary.")
    if model.main_input_name != "input_ids":
        raise ValueError(f"It takes {model.main_input_name}, and not text.")
    return tokenizer, model.get_encoder() if model.config.is_encoder_decoder else model


@contextmanager
def _quietly() -> Iterator[None]:
    """Without a progress bar, or a report on the heads that an encoder has no use for."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _poolings(folder: Path) -> list[Callable[[Tensor], Tensor]]:
    """Those that a folder of sentence-transformers asks for; for any other, the mean."""
    config = {"pooling_mode": "mean"}
    for module in _json(folder / "modules.json"):
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            config = json.loads((folder / module["path"] / "config.json").read_bytes())
        elif kind not in ("Transformer", "Normalize"):
            raise ValueError(f"It has a {kind} module, and only pooling is followed.")
    named = np.atleast_1d(config.get("pooling_mode", [])).tolist()
    chosen = [
        pool
        for (name, earlier), pool in _POOLINGS.items()
        if name in named or config.get(f"pooling_mode_{earlier}")
    ]
    if len(chosen) < max(len(named), 1):
        raise ValueError(f"Its pooling is unknown: {config}.")
    return chosen


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}
