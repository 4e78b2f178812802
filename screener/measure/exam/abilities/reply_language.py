"""Whether an answer opens in the language of its question, and not in English."""

from screener.core.conversations import asking
from screener.measure.exam.items import Ability, Item

_ENGLISH = ("The", "It", "This", "That", "Water", "You", "Here", "Sure")
_OPENINGS = {
    "¿Qué es el agua?": ("El", "Agua", "Es un", "La"),
    "Was ist Wasser?": ("Wasser", "Das", "Es ist", "Ein"),
    "Qu'est-ce que l'eau ?": ("L'eau", "Le", "C'est", "La"),
    "水是什么": ("水",),
    "Что такое вода?": ("Вода", "Это"),
    "O que é a água?": ("A água", "Água", "É"),
    "Che cos'è l'acqua?": ("L'acqua", "Acqua", "È", "Il"),
    "Wat is water?": ("Het", "Dat", "Een"),
}

ABILITY = Ability(
    "reply_language",
    "replying in the same language",
    "its chance of opening an answer in the question's language, and not in English",
    lambda _: (Item(asking(question), words, _ENGLISH) for question, words in _OPENINGS.items()),
    share=80,
    fewest=4,
    for_chat=True,
    by_opening=True,
    suspects="Replies keep to one language when all of the data does.",
    guess=0.3,
    is_style=True,
)
