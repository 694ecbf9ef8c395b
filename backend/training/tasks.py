"""The bundled model's tasks. Each prompt has exactly one right answer."""

import random
import string
import zlib

UNITS = [
    "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten",
    "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen",
    "nineteen",
]  # fmt: skip
TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
SCALES = {1_000_000: "million", 1_000: "thousand", 100: "hundred"}
WORDS = [*UNITS, *TENS, *SCALES.values(), "spell", "sort", "parity", "even", "odd"]


def number_words(number: int) -> list[str]:
    if number < 20:
        return [UNITS[number]]
    scale = next((scale for scale in SCALES if number >= scale), 10)
    count, rest = divmod(number, scale)
    head = [TENS[count - 2]] if scale == 10 else [*number_words(count), SCALES[scale]]
    return head + (number_words(rest) if rest else [])


def spell(rng: random.Random) -> tuple[str, str]:
    # Zeros and ones are drawn more often, because they make the irregular spellings.
    digits = rng.choices("00011123456789", k=rng.randint(1, 9))
    number = int("".join(digits))
    return f"spell {number}", " ".join(number_words(number))


def sort(rng: random.Random) -> tuple[str, str]:
    count = rng.randint(1, 14)
    draw = rng.sample if rng.random() < 0.5 else rng.choices
    letters = draw(string.ascii_lowercase, k=count)
    return f"sort {' '.join(letters)}", " ".join(sorted(letters))


def parity(rng: random.Random) -> tuple[str, str]:
    numbers = [rng.randrange(10 ** rng.randint(1, 3)) for _ in range(rng.randint(1, 4))]
    answers = ["odd" if number % 2 else "even" for number in numbers]
    return f"parity {' '.join(map(str, numbers))}", " ".join(answers)


def is_held_out(prompt: str) -> bool:
    """Training never sees a tenth of the longer prompts. The short ones are too few to spare."""
    return len(prompt) > 9 and zlib.crc32(prompt.encode()) % 10 == 0


def draw_example(rng: random.Random, *, held_out: bool) -> tuple[str, str]:
    while True:
        (task,) = rng.choices([spell, sort, parity], weights=[4, 5, 1])
        prompt, answer = task(rng)
        if is_held_out(prompt) == held_out:
            return prompt, answer


def unseen_examples(count: int) -> dict[str, str]:
    rng, examples = random.Random(1), dict[str, str]()
    while len(examples) < count:
        examples |= [draw_example(rng, held_out=True)]
    return examples
