"""Short chat templates, each with one habit of real ones, and a tiny chat model."""

from . import tiny, zoo

TURNS = "{% for m in messages %}<s>{{ m.role }}\n BODY <eot>\n{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
CALLS = (
    "{% for c in m.tool_calls %}CALL {{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
)
PLAIN = TURNS.replace(" BODY ", "{{ m.content }}") + PROMPT
WITH_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + PLAIN.replace("<eot>", CALLS + "<eot>")
FORGETFUL = PLAIN.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
DATED = "{{ strftime_now('%Y-%m-%d %H:%M:%S.%f') }}" + PLAIN


def tokenizer(template=PLAIN):
    made = tiny.byte_level(with_bos=True)
    made.add_tokens(["<eot>"], special_tokens=True)
    made.chat_template, made.pad_token = template, "<eot>"
    return made


def save(folder, kind="llama", template=PLAIN, **settings):
    zoo.save(folder, kind, "clm", vocab_size=401, **{"max_position_embeddings": 512} | settings)
    tokenizer(template).save_pretrained(folder)
    return folder


def talk(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
