"""Recognizes a column of personal names by its values."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

_MAX_WORDS_PER_NAME = 4
_MIN_NAME_COUNT = 2
_MIN_GIVEN_NAME_FRACTION = 1 / 3
_MIN_CAPITALIZED_FRACTION = 0.8
# Common given names in several languages, without diacritics. Those that are also months or common nouns are omitted.
_GIVEN_NAME_TEXT = """
aaron abdul adam aditya ahmad ahmed aisha akira alan albert alberto alejandro aleksandr alex alexander alexandra alexei
ali alice alicia amanda amina amir amit amy ana ananya anders andre andrea andreas andrew andrzej angela anil anita ann
anna anne anthony antonio arjun arthur ashley barbara ben benjamin beth betty bob brenda brian bruno camille carl carla
carlos carmen carol caroline catherine charles charlie chiara chloe chris christian christina christine christopher
claire claudia cynthia dan daniel daniela dave david deborah deepak dennis diana diego dmitri donald donna dorothy
douglas edward elena elizabeth emily emma eric erik erin eva fatima felix fernando francesca francesco francisco gabriel
gary george giovanni giulia giuseppe greg gregory hana hannah hans haruto hassan heather helen helga henry hiroshi hugo
hussein ian ibrahim igor ines ingrid irina isabel isabella ivan jack jacob jacques james jane janet jason javier jean
jeff jeffrey jennifer jens jeremy jessica jim joan joao joe johan johannes john jonas jonathan jorg jorge jose joseph
joshua juan judith julia julie jurgen justin karen karl katarzyna kate katherine kathleen kelly kenji kenneth kevin
khalid kim kimberly klaus kofi kwame larry lars laura lauren lea lena leo liam linda lisa luca lucas lucia lucy luis
lukas luke manuel marco margaret maria marie mario marta martha martin mary maryam matt matteo matthew megan mehmet mei
melissa mia michael michelle miguel mike mohamed mohammad mohammed monica muhammad mustafa nadia nancy natalia natasha
nathan nicholas nick nicolas nicole nina noah olga oliver olivia omar oscar pablo pamela patricia patrick paul paula
pedro peter petra philip pierre piotr pooja priya rachel rafael rahul raj rajesh ravi rebecca ricardo richard robert
roberto roger ronald ruth ryan sabine sam samantha samuel sandra sanjay sara sarah scott sean sergei sergio sharon simon
sofia sophia sophie stefan stephanie stephen steve steven sunil susan sven takashi tatiana teresa thomas tim timothy tom
tomasz tony tyler ursula victor vikram vincent vladimir walter wei william wolfgang xin yuki yusuf zainab zoe
"""
_GIVEN_NAMES = frozenset(_GIVEN_NAME_TEXT.split())


def has_given_names(values: Sequence[str]) -> bool:
    """Return whether enough distinct `values` contain a given name, as "ann lee", "LEE, ANN" and "ann.lee" do."""
    name_count = 0
    for value in values:
        words = re.findall(r"[a-z]+", unicodedata.normalize("NFKD", value).encode("ascii", "ignore").decode().lower())
        name_count += len(words) <= _MAX_WORDS_PER_NAME and not _GIVEN_NAMES.isdisjoint(words)
    return name_count >= max(_MIN_NAME_COUNT, _MIN_GIVEN_NAME_FRACTION * len(values))


def has_capitalized_names(values: Sequence[str]) -> bool:
    """Return whether distinct `values` are capitalized words, like "Bo Chen", that share none, unlike "High Risk"."""
    full_names = [
        words
        for words in map(str.split, values)
        if 2 <= len(words) <= _MAX_WORDS_PER_NAME
        and all(word[0].isupper() and not word[-1].isdigit() for word in (words[0], words[-1]))
    ]
    word_counts = Counter(word for words in full_names for word in words if not word.endswith("."))
    return (
        len(full_names) >= max(_MIN_NAME_COUNT, _MIN_CAPITALIZED_FRACTION * len(values))
        and max(word_counts.values(), default=0) <= len(full_names) / 2
    )
