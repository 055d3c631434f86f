"""Reads numbers as people and models write them, exactly."""

import re
import unicodedata
from fractions import Fraction

_LONGEST = 200
_CURRENCY = "$€£¥₹"
_EXPONENT = r"(?:[eE][-+]?\d{1,3}(?!\d))?"
_UNSIGNED = rf"(?:\d{{1,3}}(?:,\d{{3}}(?!\d))+(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+){_EXPONENT}"
# A dash after a digit or a bracket subtracts, and a digit after ^ belongs to a unit.
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)\]])-[{_CURRENCY}]?)?(?<![\d^])(?P<top>{_UNSIGNED})(?: ?/ ?(?P<bottom>{_UNSIGNED}))?"
)
_WITH_COMMA = re.compile(r"(?<![\d.])(?:[1-9]\d{0,2}(?:\.\d{3}(?!\d))+(?:,\d+)?|\d+,\d+)")
# Before a word, or before "1. Word", the hashes start a Markdown heading.
_MARKER = re.compile(rf"\\boxed|####(?=[\s*+{_CURRENCY}-]{{0,9}}\.?\d)(?! *\d{{1,2}}[.)] +[^\W\d])")
_SPELLINGS = {
    mark: re.compile(
        rf"(?P<whole>[1-9]\d{{0,2}}(?P<gap>[{gaps} '\u2019_])(?:\d{{2,3}}(?P=gap))*\d{{3}}|\d*)"
        rf"(?:[{mark}](?P<part>\d*))?(?P<exponent>{_EXPONENT})"
    )
    for mark, gaps in ((".", ","), (",", "."))
}


def last_number(reply: str, mark: str = ".") -> Fraction | None:
    """The last number, unless `\\boxed{}` or `####` singles one out. Where the `mark` is a comma, 2.5 is still read."""
    text = _plain(reply)
    if mark == ",":
        text = _WITH_COMMA.sub(lambda found: found[0].replace(".", "").replace(",", "."), text)
    marked = _MARKER.split(text)
    found = _NUMBER.search(marked[-1]) if len(marked) > 1 else None
    if not (found := found or next(reversed(list(_NUMBER.finditer(text))), None)) or len(found[0]) > _LONGEST:
        return None
    top, bottom = (Fraction(part.replace(",", "")) for part in (found["top"], found["bottom"] or "1"))
    return (-top if found["sign"] else top) / bottom if bottom else None


def readings(text: str) -> dict[str, Fraction]:
    """The value of a text that is one number, under each decimal mark that makes sense of it: 1,234 has two."""
    text = re.sub(f"[{_CURRENCY}%]", "", _plain(text)).strip()
    negative = text.startswith("-") or text.endswith("-") or (text.startswith("(") and text.endswith(")"))
    top, slash, bottom = text.strip("+-() ").partition("/")
    if len(text) > _LONGEST or (slash and not (bottom.strip().isdecimal() and int(bottom))):
        return {}
    values = {}
    for mark, spelling in _SPELLINGS.items():
        if (found := spelling.fullmatch(top.strip())) and (found["whole"] or found["part"]):
            if slash and found["gap"] == " ":  # 1 100/200 is a mixed number
                continue
            whole = re.sub(r"\D", "", found["whole"])
            value = Fraction(f"{whole or 0}.{found['part'] or 0}{found['exponent']}") / int(bottom or 1)
            values[mark] = -value if negative else value
    return values


def _plain(text: str) -> str:
    text = re.sub("[²³]", "", text)  # these would become digits
    text = re.sub("(?<=\\d)(?=[¼-¾⅐-⅞])", " ", text)
    text = unicodedata.normalize("NFKC", text).translate({0x2212: "-", 0x2013: "-", 0x2044: "/"})
    text = re.sub(r"\\[dt]?frac\{(-?[\d.]+)\}\{([\d.]+)\}", r"\1/\2", text)
    return re.sub(r"\{,\}|,\\!|(?<=\d)\\,(?=\d)", ",", text).replace("\\$", "$")
