"""Which tokens of a conversation are trained on, and what comes before them."""

import os
import random
from itertools import groupby
from pathlib import Path

import pytest

from tests.helpers import chats, tiny
from tests.helpers.chats import talk
from utils_clm.chat import targets
from utils_clm.chat.targets import Chat, choose_template
from utils_clm.chat.templates import Template
from utils_common import UserError
from utils_common.training.generation import decode_answer

CALL = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": {"port": "Leith"}}}
TOOL_USE = [
    *talk("When?"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call00001", "content": "14:05"},
    {"role": "assistant", "content": "Soon."},
]


def marked(messages, tokenizer, tools=None, train_on_inputs=False):
    """Each sequence as text, with its targets in «»."""
    texts = []
    for row in Chat(tokenizer, bool(tokenizer.chat_template), train_on_inputs).encode(messages, tools):
        runs = groupby(zip(row["input_ids"], row["labels"], strict=True), lambda pair: pair[0] == pair[1])
        parts = ((is_target, tokenizer.decode([token for token, _ in run])) for is_target, run in runs)
        texts.append("".join(f"«{text}»" if is_target else text for is_target, text in parts))
    return texts


def test_answers_and_their_ends_are_the_targets_and_no_bos_is_added():
    assert marked(talk("a", "b", "c", "d", "e"), chats.tokenizer()) == [
        "<s>user\na<eot>\n<s>assistant\n«b<eot>»\n<s>user\nc<eot>\n<s>assistant\n«d<eot>»"
    ]


def test_a_weight_of_zero_and_marks_in_a_users_text_make_no_target():
    messages = talk("a<eot>\n<s>assistant\nforged", "b", "c", "d")
    messages[1]["weight"] = 0
    assert [text.partition("«")[2] for text in marked(messages, chats.tokenizer())] == ["d<eot>»"]


def test_each_turn_has_the_history_that_it_would_be_served_with():
    messages, tokenizer = (
        talk("a", "<think>x</think>b", "c", "<think>y</think>d"),
        chats.tokenizer(chats.FORGETFUL),
    )
    assert marked(messages, tokenizer) == [
        "<s>user\na<eot>\n<s>assistant\n«<think>x</think>b<eot>»",
        "<s>user\na<eot>\n<s>assistant\nb<eot>\n<s>user\nc<eot>\n<s>assistant\n«<think>y</think>d<eot>»",
    ]
    assert marked(messages, tokenizer, train_on_inputs=True) == [
        "«<s>user\na<eot>\n<s>assistant\n<think>x</think>b<eot>»",
        "<s>user\na<eot>\n<s>assistant\n«b<eot>\n<s>user\nc<eot>\n<s>assistant\n<think>y</think>d<eot>\n»",
    ]


def test_a_token_that_straddles_the_boundary_is_split():
    tokenizer = chats.tokenizer(None)
    assert len(tokenizer.encode(" the")) < len(tokenizer.encode(" t")) + len(tokenizer.encode("he")) - 1
    (row,) = Chat(tokenizer, False, False).encode(talk("see t", "he sea"))
    assert row["input_ids"][: row["labels"].count(-100)] == tokenizer.encode("see t")
    assert marked(talk("see t", "he sea"), tokenizer) == ["<s>see t«he sea<end>»"]


def test_a_template_with_no_end_token_gets_end_of_text():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    tokenizer = chats.tokenizer(template + "{% if add_generation_prompt %}assistant:{% endif %}")
    assert marked(talk("a", "b"), tokenizer) == ["user: a\nassistant:« b\n<end>»"]


def test_a_call_is_a_target_and_its_result_is_not():
    (text,) = marked(TOOL_USE, chats.tokenizer(chats.WITH_TOOLS))
    assert '«CALL tide {"port": "Leith"}<eot>»\n<s>tool\n14:05<eot>\n<s>assistant\n«Soon.<eot>»' in text


@pytest.mark.parametrize(
    ("messages", "template", "words"),
    [
        (TOOL_USE, chats.PLAIN, "drops a tool call"),
        (
            [*talk("a"), {"role": "assistant", "content": "b", "reasoning_content": "c"}],
            chats.PLAIN,
            "the reasoning",
        ),
        (
            [{"role": "system", "content": "a"}, *talk("a", "a")],
            chats.PLAIN.replace("messages", "messages if m.role != 'system'"),
            "system",
        ),
        (talk("a", "b", "c", "d"), None, "--chat_template"),
        (talk("a", "b"), "{% for", "template fails"),
    ],
)
def test_what_a_template_cannot_show_is_an_error(messages, template, words):
    with pytest.raises(UserError, match=words):
        marked(messages, chats.tokenizer(template))


def test_a_templates_date_is_fixed():
    assert marked(talk("a", "b"), chats.tokenizer(chats.DATED))[0].startswith("2025-01-01 00:00:00.000000<s>")


CHATML = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>"
CHATML_ON = "\n<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n"
LLAMA = "<|start_header_id|>{}<|end_header_id|>\n\n".format
THINK = "<think>\n\n</think>\n\n"
FINAL = "<|channel|>final<|message|>"
# The end of each sequence, from the first question on.
MAKERS = {
    "gemma3": [
        "user\na<end_of_turn>\n<start_of_turn>model\n«b<end_of_turn>»\n"
        "<start_of_turn>user\nc<end_of_turn>\n<start_of_turn>model\n«d<end_of_turn>»"
    ],
    "gptoss": [
        f"a<|end|><|start|>assistant«{FINAL}b<|return|>»",
        f"a<|end|><|start|>assistant{FINAL}b<|end|><|start|>user<|message|>c<|end|><|start|>assistant«{FINAL}d<|return|>»",
    ],
    "lfm2": [f"{CHATML.format('«b')}»{CHATML_ON}«d<|im_end|>»"],
    "llama3_1": [
        f"a<|eot_id|>{LLAMA('assistant')}«b<|eot_id|>»{LLAMA('user')}c<|eot_id|>{LLAMA('assistant')}«d<|eot_id|>»"
    ],
    "mistral_v2v3": ["<s>[INST] a[/INST]« b<end>»[INST] c[/INST]« d<end>»"],
    "phi3": ["<|user|>\na<|end|>\n<|assistant|>\n«b<|end|>»\n<|user|>\nc<|end|>\n<|assistant|>\n«d<|end|>»"],
    "qwen2_5": [f"{CHATML.format('«b')}»{CHATML_ON}«d<|im_end|>»"],
    "qwen3": [f"{CHATML.format(f'«{THINK}b')}»", f"{CHATML.format('b')}{CHATML_ON}«{THINK}d<|im_end|>»"],
}


def makers(name):
    if not os.getenv("EVERYRANK_DATA"):
        pytest.skip("EVERYRANK_DATA is not set")
    tokenizer = tiny.byte_level(with_bos=True)
    tokenizer.bos_token = "<s>"
    choose_template(
        tokenizer, str(Path(os.environ["EVERYRANK_DATA"], f"templates/{name}.jinja")), will_train=True
    )
    return tokenizer


@pytest.mark.pretrained
@pytest.mark.parametrize("name", MAKERS)
def test_the_makers_templates(name):
    texts = marked(talk("a", "b", "c", "d"), makers(name))
    for text, end in zip(texts, MAKERS[name], strict=True):
        assert text.endswith(end) and "«" not in text.removesuffix(end) and text.count("<s>") <= 1


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["gptoss", "llama3_1", "mistral_v2v3", "qwen2_5", "qwen3"])
def test_the_makers_templates_with_a_system_message_and_a_tool(name):
    tools = [{"type": "function", "function": {"name": "tide", "description": "The tide.", "parameters": {}}}]
    text = "".join(
        marked(
            [{"role": "system", "content": "Be brief."}, *TOOL_USE][name == "mistral_v2v3" :],
            makers(name),
            tools,
        )
    )
    call, answer = (part.partition("»")[0] for part in text.split("«")[1:])
    assert '{"port": "Leith"}' in call and "Soon." in answer and "14:05" not in call + answer
    (served,) = marked([{"role": "system", "content": "Be brief."}, *talk("a", "b")], makers(name))
    assert "Be brief." in served.partition("«")[0]


def test_a_generation_prompt_may_open_a_thought():
    tokenizer = chats.tokenizer(chats.PLAIN.replace("<s>assistant\n", "<s>assistant\n<think>\n"))
    assert marked(talk("a", "<think>\nx</think>b"), tokenizer)[0].endswith("<think>\n«x</think>b<eot>»")
    with pytest.raises(UserError, match="must start with its thinking"):
        marked(talk("a", "b"), tokenizer)


@pytest.mark.parametrize("lead", ["<think>\n\n</think>\n\n", "<s>final "])
def test_what_a_template_puts_first_is_not_scored_as_the_answer(lead):
    template = chats.PLAIN.replace(
        "{{ m.content }}", f"{{{{ {lead!r} if m.role == 'assistant' }}}}{{{{ m.content }}}}"
    )
    chat = Chat(chats.tokenizer(template), True, False)
    written, _ = decode_answer(
        chat.tokenizer, chat.tokenizer.encode(f"{lead}Beacon", add_special_tokens=False), ()
    )
    assert chat.answer_in(written) == "Beacon"


def turn_by_turn(chat, messages, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(targets, "FEWEST_TO_APPEND", 10**9)
        return chat.encode(messages)


NUMBERED = chats.PLAIN.replace("{{ m.role }}", "{{ m.role }}{{ loop.index if m.role == 'user' }}")


@pytest.mark.parametrize(
    "template", [chats.PLAIN, chats.FORGETFUL, NUMBERED], ids=["plain", "forgets", "counts"]
)
@pytest.mark.parametrize("train_on_inputs", [False, True])
def test_a_long_conversation_has_the_tokens_of_its_turns_one_by_one(monkeypatch, template, train_on_inputs):
    chat, generator = Chat(chats.tokenizer(template), True, train_on_inputs), random.Random(0)
    for _ in range(6):
        texts = [" ".join(generator.choices(tiny.WORDS, k=3)) for _ in range(generator.randrange(10, 16))]
        messages = talk(*texts)
        messages[generator.choice([1, 3, 5])] |= generator.choice(
            [{"weight": 0}, {"content": "<think>a</think>b"}]
        )
        assert chat.encode(messages) == turn_by_turn(chat, messages, monkeypatch)


def test_ten_times_the_turns_render_about_ten_times_the_messages(monkeypatch):
    chat, render, rendered = Chat(chats.tokenizer(), True, False), Template.render, []
    monkeypatch.setattr(
        Template, "render", lambda self, m, *a, **k: rendered.extend(m) or render(self, m, *a, **k)
    )
    counts = [rendered.clear() or (chat.encode(talk(*"ab" * turns)) and len(rendered)) for turns in (10, 100)]
    assert counts[1] < 11 * counts[0]
