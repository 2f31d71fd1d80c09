"""Random ways to arrive at a message."""

from .models import WORDS


def random_text(rng, words=8):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, words))) + rng.choice(["", "?", ".", " "])


def random_edit(rng, box):
    """A key, a backspace, a paste, or a change in the middle."""
    at = rng.randint(0, len(box))
    return rng.choice(
        [
            box + rng.choice("eistu ?"),
            box[:-1],
            box + random_text(rng, 30),
            box[:at] + random_text(rng, 2) + box[at + rng.randint(0, 5) :],
            box[:at],
        ]
    )


def random_typing(rng):
    """What the box holds, step by step. The last step is never blank."""
    boxes = [random_text(rng)]
    for _ in range(rng.randint(0, 8)):
        boxes.append(random_edit(rng, boxes[-1]))
    return boxes if boxes[-1].strip() else [*boxes, random_text(rng)]
