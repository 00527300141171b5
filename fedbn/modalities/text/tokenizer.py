"""Splits text into words. Exported models depend on these rules, so a change needs a new `data.decoder_version`."""

import re
import unicodedata

# In scripts that are written without spaces, each character is a token.
_KANA_AND_HAN = r"\u3040-\u30ff\u3400-\u9fff"
_UNSPACED_SCRIPTS = (
    _KANA_AND_HAN
    + r"\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Myanmar and Khmer
    + r"\u1950-\u19ff\u1a20-\u1aaf\u1b00-\u1b7f\ua980-\ua9ff\uaa60-\uaadf"  # Tai scripts, Balinese and Javanese
    + r"\u2e80-\u2fdf\u3100-\u312f\u31f0-\u31ff\ua000-\ua4cf\uf900-\ufaff\U00020000-\U0003ffff"  # other CJK, and Yi
    + r"\U0001f300-\U0001faff"  # emoji
)
_COMBINING_MARKS = "".join(
    character
    for character in map(chr, range(0x0E00, 0x1B80))
    if unicodedata.category(character) in ("Mn", "Mc") and re.match(f"[{_UNSPACED_SCRIPTS}]", character)
)


def _compile_word_pattern(unspaced_scripts: str, marks: str) -> re.Pattern[str]:
    # A negated class, because \w would split Indic words at their vowel signs and drop emoji.
    letter = rf"[^\s\x00-/:-@\[-`{{-\xbf\u2000-\u206f\u3000-\u303f\ufeff{unspaced_scripts}]"
    return re.compile(rf"[{unspaced_scripts}]{marks}|{letter}+(?:'{letter}+)*")


_WORD_PATTERNS = {
    1: _compile_word_pattern(_KANA_AND_HAN, ""),
    2: _compile_word_pattern(_UNSPACED_SCRIPTS, rf"[{_COMBINING_MARKS}\ufe0f]*"),
}
_UNSPACED_CHARACTER = re.compile(f"[{_UNSPACED_SCRIPTS}]")


def tokenize(text: str, version: int = 2) -> list[str]:
    """Return the words of `text`, NFKC-normalized and case-folded, without punctuation, under decoder `version`."""
    return _WORD_PATTERNS[version].findall(unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'"))


def is_unspaced(token: str) -> bool:
    """Return whether `token` is in a script that is written without spaces."""
    return bool(_UNSPACED_CHARACTER.match(token))
