"""Tiny tokenizers, models and data, made on the spot."""

import random
import re
import string

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from .launch import SAMPLES

CHINESE = "灯塔建于年高四十一米面包靠野生酵母发起来。，"
TEXT = "".join(path.read_text() for path in sorted(SAMPLES.glob("*_*.*")) if path.suffix != ".jsonl")
WORDS = sorted(set(re.findall(r"[a-z]{2,}", TEXT.lower())))
CHARACTERS = string.ascii_lowercase + string.digits + string.punctuation + CHINESE
SIZE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def _wrap(backend, template=None, **special):
    if template:
        marks = [(special[name], backend.token_to_id(special[name])) for name in ("cls_token", "sep_token")]
        backend.post_processor = processors.TemplateProcessing(*template, special_tokens=marks)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=512, **special)


def wordpiece():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS, *CHARACTERS, *(f"##{c}" for c in CHARACTERS)]
    backend = tokenizers.Tokenizer(
        models.WordPiece({piece: n for n, piece in enumerate(pieces)}, unk_token="[UNK]")
    )
    backend.normalizer, backend.pre_tokenizer = (
        normalizers.BertNormalizer(),
        pre_tokenizers.BertPreTokenizer(),
    )
    backend.decoder = decoders.WordPiece()
    template = "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"
    return _wrap(
        backend, template, pad_token="[PAD]", unk_token="[UNK]", cls_token="[CLS]", sep_token="[SEP]"
    )


def byte_level(with_bos=False):
    """Like GPT-2's: it has no padding token, and a word's offsets include the space before it."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": ["<end>", "<s>"], "initial_alphabet": alphabet, "show_progress": False}
    backend.train_from_iterator([TEXT], tokenizers.trainers.BpeTrainer(vocab_size=400, **options))
    if with_bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return _wrap(backend, eos_token="<end>")


def sentencepiece():
    pieces = ["<pad>", "<unk>", "<s>", "</s>", "▁", *(f"▁{word}" for word in WORDS[::2]), *CHARACTERS]
    backend = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=1))
    backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Metaspace()
    template = "<s> $A </s>", "<s> $A </s> </s> $B </s>"
    return _wrap(backend, template, pad_token="<pad>", unk_token="<unk>", cls_token="<s>", sep_token="</s>")


def bert(kind=transformers.BertForSequenceClassification, dropout=0.0, **settings):
    torch.manual_seed(0)
    settings = (
        SIZE | {"vocab_size": len(WORDS) + 2 * len(CHARACTERS) + 4, "initializer_range": 0.2} | settings
    )
    return kind(
        transformers.BertConfig(hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout, **settings)
    )


def gpt2(kind=transformers.GPT2LMHeadModel, dropout=0.0):
    torch.manual_seed(0)
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": 400, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 128}
    return kind(
        transformers.GPT2Config(bos_token_id=0, eos_token_id=0, initializer_range=0.2, **sizes, **rates)
    )


def rows(count, language_model=False, longest=40):
    """Rows of uneven length. Each one's first token is its number, plus 4."""
    generator = random.Random(count)
    made = []
    for number in range(count):
        ids = [number + 4, *(generator.randrange(4, 300) for _ in range(generator.randrange(2, longest)))]
        made.append({"input_ids": ids, "labels": ids if language_model else generator.randrange(2)})
    return made


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class SizedStream(Stream):
    def __len__(self):
        return len(self.items)


def trainer(folder, model=None, kind=None, trainer=None, **settings):
    """A Trainer as a user's own script would make it."""
    from utils_common import Trainer, TrainingArguments
    from utils_common.collate import PadCollator

    args = TrainingArguments(output_dir=str(folder), **settings)
    return (kind or Trainer)(bert() if model is None else model, args, PadCollator(0), **(trainer or {}))


def accuracy(result):
    return {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean()}
