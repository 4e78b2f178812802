"""Whether an answer opens on the subject of its question.

A model that has settled on a stock opening, or that answers some other question, fails here
whatever it says instead.
"""

from collections.abc import Iterator
from itertools import pairwise

from screener.core.conversations import asking
from screener.measure.exam.items import Ability, Examinee, Item
from screener.measure.exam.marking import LEAD

# Each has the words with which a direct answer can begin.
QUESTIONS = {
    "What do bees make?": "bees honey honeybees bee",
    "Who wrote Hamlet?": "William Hamlet Shakespeare play author",
    "Why does ice float?": "ice water because reason",
    "Where is Kenya?": "Kenya Africa East Republic country",
    "What is a volcano?": "volcano volcanoes volcanic",
    "How do owls hunt?": "owls owl",
    "What causes rust?": "rust iron oxidation corrosion rusting",
    "Who was Mozart?": "Mozart Wolfgang Austrian composer",
    "What is inflation?": "inflation rise",
    "How do magnets work?": "magnets magnet magnetism magnetic",
    "Where do pandas live?": "pandas panda giant China",
    "What is tofu made of?": "tofu soybeans soy",
    "Why do leaves fall?": "leaves trees leaf falling because",
    "What is a verb?": "verb verbs word",
    "When is Halloween?": "Halloween October",
    "What do lungs do?": "lungs lung",
    "How tall is Everest?": "Everest Mount height",
    "What is jazz?": "jazz genre",
    "Who invented the radio?": "Guglielmo Marconi radio invention inventor",
    "What do cows eat?": "cows grass cattle cow",
}


def _openings(words: str) -> tuple[str, ...]:
    forms = ("{capital}", "The {word}", "A {word}")
    return tuple(
        form.format(word=word, capital=word.capitalize())
        for word in words.split()
        for form in forms
    )


def _items(_: Examinee) -> Iterator[Item]:
    for (question, words), (_other, others) in pairwise(QUESTIONS.items()):
        yield Item(asking(question), _openings(words), _openings(others.split()[0]))


ABILITY = Ability(
    "relevance",
    "answering the question",
    "its chance of opening an answer on the subject that was asked about",
    _items,
    LEAD,
    share=170,
    fewest=6,
    for_chat=True,
    by_opening=True,
    failure="open off the subject",
    suspects="Answers stray when the data has stock text, or pairs them with wrong questions.",
    leeway=2.5,
    is_style=True,
)
