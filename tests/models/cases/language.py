"""Language models from Hugging Face Transformers, split along the sequence, with their own losses."""

import difflib
import inspect

import torch
from torch import Tensor, nn

from tests.models.case import Case

DISTILGPT2 = "distilbert/distilgpt2"
LENGTH, VOCABULARY = 128, 96
IGNORED = -100
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "max_position_embeddings": LENGTH,
    "use_cache": False,
}


def _distilgpt2() -> nn.Module:
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(
        DISTILGPT2, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, use_cache=False
    )
    # This is the default. Left unnamed, it makes forward log a warning, which no whole graph can hold.
    model.loss_type = "ForCausalLM"
    return model


def _llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**SMALL, num_key_value_heads=2, initializer_range=0.2))


def _bert() -> nn.Module:
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(**SMALL, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, initializer_range=0.2)
    return BertForMaskedLM(config)


def _text() -> dict[str, Tensor]:
    from transformers import AutoTokenizer

    text = " ".join(inspect.cleandoc(difflib.SequenceMatcher.__doc__ or "").split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(DISTILGPT2)(text).input_ids[:LENGTH]).view(1, LENGTH)
    return {"input_ids": tokens, "labels": tokens}


def _tokens() -> dict[str, Tensor]:
    tokens = torch.randint(VOCABULARY, (2, LENGTH))
    return {"input_ids": tokens, "labels": tokens}


def _padded_tokens() -> dict[str, Tensor]:
    """The second text ends before the cut, so the last rank holds only padding of it."""
    real = torch.arange(LENGTH) < torch.tensor([[LENGTH - 9], [LENGTH // 3]])
    tokens = torch.randint(2, VOCABULARY, real.shape) * real
    hidden = real & (torch.rand(real.shape) < 0.3)
    return {
        "input_ids": tokens.masked_fill(hidden, 1),
        "attention_mask": real.long(),
        "labels": tokens.masked_fill(~hidden, IGNORED),
    }


def _own_loss(model: nn.Module, **inputs: Tensor) -> tuple[Tensor, Tensor]:
    result = model(**inputs)
    return result.logits, result.loss


CASES = [
    Case(
        "distilgpt2",
        f"`{DISTILGPT2}`, pretrained, with its default `loss_type` named; {LENGTH} tokens of `difflib`'s documentation",
        build=_distilgpt2,
        inputs=_text,
        dims={"input_ids": (1,), "labels": (1,)},
        step=_own_loss,
        needs=("transformers.models.gpt2.modeling_gpt2", "transformers.models.auto.tokenization_auto"),
        float32_inside="The loss",
        vector_kernels=True,
    ),
    Case(
        "llama",
        f"Transformers' Llama with grouped-query attention; 2 x {LENGTH} tokens",
        build=_llama,
        inputs=_tokens,
        dims={"input_ids": (1,), "labels": (1,)},
        step=_own_loss,
        needs=("transformers.models.llama.modeling_llama",),
        float32_inside="RMS norms, rotary angles and the loss",
    ),
    Case(
        "bert",
        f"Transformers' masked-language BERT with a padding mask; 2 x {LENGTH} tokens",
        build=_bert,
        inputs=_padded_tokens,
        dims={"input_ids": (1,), "attention_mask": (1,), "labels": (1,)},
        step=_own_loss,
        needs=("transformers.models.bert.modeling_bert",),
    ),
]
