"""An embedding model or a reranker on torch, with the results that sentence-transformers gives for it."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from msgspec import Struct
from torch import Tensor

from tabby_backends.common.embedding.files import SentenceFiles, read_file
from tabby_backends.common.embedding.inputs import Item
from tabby_backends.common.embedding.model import BatchLimits, EmbeddingModel, Rows
from tabby_backends.transformers import TransformersSettings
from tabby_backends.transformers.embedding_head import Layer, Pooling, activation_named, read_layers
from tabby_backends.transformers.embedding_layouts import input_builder
from tabby_backends.transformers.embedding_packed import run_packed, start_packing
from tabby_backends.transformers.errors import first_line
from tabby_backends.transformers.linear import tune_for_cpu
from tabby_backends.transformers.reading import choose_device, read_config, read_weights, set_threads
from tabby_core.api import ModelSource, Progress, SetupError
from tabby_core.stepping.settings import DEFAULT_TOKEN_LIMIT

logger = logging.getLogger(__name__)

STEPS = 2
# A CPU is fastest while a layer's activations fit in its caches. A GPU needs far more to keep it busy.
CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 1024, 16384
MOST_INPUTS = 256


class _Verdict(Struct):
    """A causal reranker's score is the logit of "yes" minus that of "no", as the token after the input."""

    true_token_id: int
    false_token_id: int | None = None


class TorchEmbeddingModel(EmbeddingModel):
    """Runs a transformer on packed or padded batches, and then its pooling, its classifier or its yes-or-no verdict."""

    def __init__(self, source: ModelSource, settings: TransformersSettings, progress: Progress) -> None:
        progress(0, STEPS)
        self._device = choose_device(settings.device)
        self.device = self._device.type
        on_cpu = self.device == "cpu"
        batch_tokens = settings.chunk_size or (CPU_BATCH_TOKENS if on_cpu else GPU_BATCH_TOKENS)
        set_threads(settings.threads)
        try:
            self._read(source, settings, progress)
            if on_cpu:
                tune_for_cpu(self._model, may_widen=settings.dtype == "auto")
            # Packed inputs attend one at a time, which would leave a GPU idle.
            packs = on_cpu and settings.task != "rank" and start_packing(self._model)
            self.limits = BatchLimits(batch_tokens, MOST_INPUTS, pads=not packs)
            self.warm_up(ranks=settings.task == "rank")
        except Exception as error:  # Several libraries read these files, and each has its own exceptions.
            logger.debug("Loading failed", exc_info=True)
            raise SetupError(f"cannot load {source.folder}: {first_line(error)}") from error
        progress(STEPS, STEPS)
        name, dtype = type(self._model).__name__, self._model.dtype
        logger.info("%s on %s in %s, for inputs of up to %d tokens", name, self._device, dtype, self.inputs.length)

    @torch.inference_mode()
    def forward(self, items: Sequence[Item]) -> Rows:
        rows = self._run_padded(items) if self.limits.pads else self._run_packed(items)
        for layer in self._layers:
            rows = layer(rows)
        result: Rows = rows.cpu().numpy()
        return result

    def close(self) -> None:
        del self._model

    def _run_packed(self, items: Sequence[Item]) -> Tensor:
        assert self._pooling
        # The pooling takes batches, so each item has a row of its own here, as a batch of one.
        starts = torch.tensor([[item.pooled_from] for item in items])
        ends = torch.tensor([[len(item.ids)] for item in items])
        batches = zip(run_packed(self._model, items), starts, ends, strict=True)
        return torch.cat([self._pooling(tokens, start, end) for tokens, start, end in batches])

    def _run_padded(self, items: Sequence[Item]) -> Tensor:
        """Run the items as rows that are padded on the right, and return each one's pooled vector or its logits."""
        bounds = [(item.pooled_from, len(item.ids), item.second_from or len(item.ids)) for item in items]
        starts, ends, document_starts = torch.tensor(bounds, device=self._device).T
        longest = max(len(item.ids) for item in items)
        ids = np.full((len(items), longest), self._padding, np.int64)
        for row, item in zip(ids, items, strict=True):
            row[: len(item.ids)] = item.ids
        positions = torch.arange(longest, device=self._device)
        mask = positions < ends[:, None]
        arguments = {"input_ids": torch.from_numpy(ids).to(self._device), "attention_mask": mask.long()}
        if items[0].second_from is not None:  # The model tells query and document apart by token types.
            arguments["token_type_ids"] = (mask & (positions >= document_starts[:, None])).long()

        if self._pooling:
            return self._pooling(self._model(**arguments, **self._options).last_hidden_state, starts, ends)
        if self._verdict:
            return self._score_verdict(self._verdict, arguments, ends)
        logits: Tensor = self._model(**arguments, **self._options).logits
        return logits.float()

    def _score_verdict(self, verdict: _Verdict, arguments: dict[str, Tensor], ends: Tensor) -> Tensor:
        """Return each input's score. Logits take much memory, so they are computed only where some input ends."""
        last_positions, column_of_input = torch.unique(ends - 1, return_inverse=True)
        logits = self._model(**arguments, **self._options, logits_to_keep=last_positions).logits
        last_logits: Tensor = logits[torch.arange(len(ends)), column_of_input].float()
        yes = last_logits[:, verdict.true_token_id]
        no = 0 if verdict.false_token_id is None else last_logits[:, verdict.false_token_id]
        return (yes - no)[:, None]

    def _read(self, source: ModelSource, settings: TransformersSettings, progress: Progress) -> None:
        """Load the model with the head that its task needs, then the layers after it, then the input builder."""
        files = SentenceFiles.read(source)
        ranks = settings.task == "rank"
        is_causal = _architecture(source).endswith(("ForCausalLM", "LMHeadModel"))
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source.folder, trust_remote_code=False, local_files_only=True
        )
        # These are the steps after the transformer. The first may say how to read its output, and the rest are layers.
        steps = [module for module in files.modules if module.kind != "Transformer"]
        self._pooling: Pooling | None = None
        self._verdict: _Verdict | None = None
        auto: Any = transformers.AutoModel
        if steps and steps[0].kind == "Pooling":
            self._pooling = Pooling.read(source, steps.pop(0))
        elif not ranks:
            # The files name no pooling. In a causal model, only the last token has seen the whole input.
            self._pooling = Pooling("lasttoken" if is_causal and source.config.get("is_causal", True) else "mean")
        elif steps and steps[0].kind == "LogitScore":
            auto = transformers.AutoModelForCausalLM
            self._verdict = read_file(source, steps.pop(0).file("config.json"), _Verdict)
        elif is_causal:
            auto = transformers.AutoModelForCausalLM
            self._verdict = _yes_or_no(tokenizer)
        else:
            auto = transformers.AutoModelForSequenceClassification
        self._layers = read_layers(source, steps, self._device)
        self._model = model = _read_model(auto, source, settings.dtype, self._device)
        progress(1, STEPS)

        config = model.config.get_text_config()
        self._options = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
        # A decoder's classifier finds each input's last token by looking for the config's padding token.
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = tokenizer.pad_token_id or 0
        self._padding = config.pad_token_id
        if ranks:
            self._layers += [_only_score, _score_activation(source, files)]
        elif dimensions := files.model.truncate_dim:
            self._layers.append(lambda rows: rows[:, :dimensions])
        # `max_seq_len` overrides the length that the files state, but neither may exceed the model's positions.
        stated = files.inputs.max_seq_length or min(tokenizer.model_max_length, DEFAULT_TOKEN_LIMIT)
        wanted_length = settings.max_seq_len or stated
        self.inputs = input_builder(
            tokenizer,
            files,
            length=min(wanted_length, _positions(model) or wanted_length),
            size=model.get_input_embeddings().num_embeddings,
            ranks=ranks,
            is_causal=is_causal,
            pools_prompt=self._pooling is None or self._pooling.include_prompt,
        )


def _architecture(source: ModelSource) -> str:
    return str(next(iter(source.config.get("architectures") or ()), ""))


def _read_model(auto: Any, source: ModelSource, dtype: str, device: torch.device) -> Any:
    config = read_config(source)
    # `AutoModel` would add the decoder of a model such as T5, and only its encoder is needed.
    has_decoder = config.is_encoder_decoder or _architecture(source).endswith("EncoderModel")
    if auto is transformers.AutoModel and has_decoder:
        auto = transformers.AutoModelForTextEncoding
    return read_weights(auto, source, config, dtype, device, unused=("pooler.",))  # The pooler's output is never used.


def _positions(model: Any) -> int | None:
    """Return the most tokens that the model can read. RoBERTa and its kin number them from their padding token on."""
    count: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if count is None or count <= 0:
        return None
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding: int | None = getattr(table, "padding_idx", None)
    return count if padding is None else count - padding - 1


def _yes_or_no(tokenizer: Any) -> _Verdict:
    vocabulary = tokenizer.get_vocab()
    if not {"yes", "no"} <= vocabulary.keys():
        raise ValueError('a causal reranker needs the tokens "yes" and "no", and this vocabulary lacks one')
    return _Verdict(vocabulary["yes"], vocabulary["no"])


def _only_score(rows: Tensor) -> Tensor:
    """Return one logit for each input. With two labels, the second means relevant."""
    if rows.shape[1] > 2:
        raise ValueError(f"it gives {rows.shape[1]} numbers for an input, and a reranker gives one or two")
    return rows if rows.shape[1] == 1 else rows[:, 1:] - rows[:, :1]


def _score_activation(source: ModelSource, files: SentenceFiles) -> Layer:
    """Releases of sentence-transformers have kept the activation's name in three places."""
    return activation_named(
        files.model.activation_fn
        or (source.config.get("sentence_transformers") or {}).get("activation_fn")
        or source.config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
