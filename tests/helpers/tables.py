"""Small labelled tables."""

TEXTS = [
    "a real joy",
    "the worst soup",
    "works beautifully",
    "it was awful",
    "five stars",
    "a nasty surprise",
]


def table(labels, header="text,label"):
    return f"{header}\n" + "".join(
        f"{text},{label}\n" for text, label in zip(TEXTS, labels * 6, strict=False)
    )
