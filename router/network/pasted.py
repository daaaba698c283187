"""What web pages and word processors put into text, and nobody can see or means to type."""

import re
from unicodedata import category, name

_SPACES = "\u00a0\u1680\u2000-\u200a\u202f\u205f\u3000"
_UNSEEN = "\u00ad\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff"
_DASHES = "\u2010-\u2015\u2212"

# Beside a letter of another script, or an emoji, they may be part of the spelling.
_STRAY_UNSEEN = re.compile(rf"(?<![^\0-\x7f{_SPACES}])[{_UNSEEN}]++(?![^\0-\x7f{_SPACES}])")
_YAML_PARTS = re.compile(
    rf"""(?P<kept>
        (?<![^\s\[{{,:]) (?: "(?:\\.|[^"\\\n])*+" | '(?:''|[^'\n])*+' )
      )
      | ^ (?P<indent> [ {_SPACES}]*+ ) [-{_DASHES}] (?P<gap> [ {_SPACES}]++ )
      | (?<![^\s:,\[\]{{}}]) [{_SPACES}]++
      | (?<![{_SPACES}]) [{_SPACES}]++ (?![^\s:,\]}}\#])
    """,
    re.MULTILINE | re.VERBOSE,
)
_IN_CURLY_QUOTES = re.compile(r"""[“”„‘‚«][^“”]*[“”‘’»"']|[“”„][^“”"]*""", re.DOTALL)


def without_unseen(text: str) -> str:
    return _STRAY_UNSEEN.sub("", text)


def tidied_yaml(text: str) -> str:
    """With plain spaces and dashes where YAML needs them. A space within a name stays as it is."""

    def tidied(part: re.Match[str]) -> str:
        if part["gap"]:
            return " " * len(part["indent"]) + "-" + " " * len(part["gap"])
        return part["kept"] or " " * len(part[0])

    return text if text.isascii() else _YAML_PARTS.sub(tidied, without_unseen(text))


def is_in_curly_quotes(text: str) -> bool:
    return not text.isascii() and bool(_IN_CURLY_QUOTES.fullmatch(text))


def look_alike_hint(text: str) -> str:
    """For a syntax error: names the first character that only looks like punctuation, if any."""
    for character in text:
        if not character.isascii() and category(character)[0] in "PZC":
            called = name(character, "character").lower()
            return f" (the line has U+{ord(character):04X}, a {called}; retype it in plain text)"
    return ""
