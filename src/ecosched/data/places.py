"""From what the user typed to one region, or to the choices."""

import difflib
import re
import unicodedata
from collections import defaultdict
from typing import TYPE_CHECKING

from ecosched.errors import InputError

if TYPE_CHECKING:
    from ecosched.data.regions import Region

_ALIASES = {
    "GB": ("UK", "Britain"),
    "US": ("United States of America",),
    "AE": ("UAE",),
    "CZ": ("Czech Republic",),
    "TR": ("Türkiye",),
    "RU": ("Russian Federation",),
    "NL": ("The Netherlands",),
    "US-DC": ("Washington DC",),
    "US-TEX-ERCO": ("ERCOT",),
    "US-NY-NYIS": ("NYISO",),
    "US-NE-ISNE": ("ISO-NE", "New England"),
    "US-CENT-SWPP": ("SPP",),
}
_SAME_PLACE_AS_A_ZONE = {"US-PR"}
# Northern Ireland's BT is left out: NESO covers Great Britain only.
_POSTCODE_AREAS = (
    "AB|AL|B|BA|BB|BD|BH|BL|BN|BR|BS|CA|CB|CF|CH|CM|CO|CR|CT|CV|CW|DA|DD|DE|DG|DH|DL|DN|DT|DY|E|EC|"
    "EH|EN|EX|FK|FY|G|GL|GU|HA|HD|HG|HP|HR|HS|HU|HX|IG|IP|IV|KA|KT|KW|KY|L|LA|LD|LE|LL|LN|LS|LU|M|"
    "ME|MK|ML|N|NE|NG|NN|NP|NR|NW|OL|OX|PA|PE|PH|PL|PO|PR|RG|RH|RM|S|SA|SE|SG|SK|SL|SM|SN|SO|SP|SR|"
    "SS|ST|SW|SY|TA|TD|TF|TN|TQ|TR|TS|TW|UB|W|WA|WC|WD|WF|WN|WR|WS|WV|YO|ZE"
)
_POSTCODE = re.compile(rf"((?:GB|UK)[:-]\s*)?((?:{_POSTCODE_AREAS})\d[A-Z\d]?)\s*(\d[A-Z]{{2}})?")


def _fold(text: str) -> str:
    letters = unicodedata.normalize("NFKD", text.casefold().replace("&", "and"))
    return "".join(c for c in letters if c.isalnum())


def _listed(regions: "list[Region]") -> str:
    return ", ".join(region.label for region in regions)


class Directory:
    """A code beats a name, which beats the last part of a code (`TX`, `DK1`)."""

    def __init__(self, regions: "dict[str, Region]") -> None:
        self._regions = regions
        self._codes = {code.casefold(): region for code, region in regions.items()}
        self._names: dict[str, list[Region]] = defaultdict(list)
        self._loose_codes: dict[str, list[Region]] = defaultdict(list)
        self._endings: dict[str, list[Region]] = defaultdict(list)
        for code, region in regions.items():
            self._loose_codes[_fold(code)].append(region)
            if region.kind == "cloud":
                self._codes[code.partition(":")[2]] = region
                continue
            if "-" in code and not (ending := code.rpartition("-")[2]).isdigit():
                self._endings[_fold(ending)].append(region)
            if code not in _SAME_PLACE_AS_A_ZONE:
                for name in self._spellings(region):
                    self._names[name].append(region)

    @staticmethod
    def _spellings(region: "Region") -> set[str]:
        return set(map(_fold, (region.name, *region.other_names, *_ALIASES.get(region.code, ()))))

    def search(self, query: str) -> "list[Region]":
        wanted = _fold(query)
        return [
            region
            for code, region in self._regions.items()
            if any(wanted in spelling for spelling in (_fold(code), *self._spellings(region)))
        ]

    def named(self, name: str) -> "list[Region]":
        return self._names.get(_fold(name), [])

    def other_readings(self, text: str) -> "list[Region]":
        if text.strip().casefold() not in self._codes:
            return []
        return [r for r in self._endings.get(_fold(text), []) if r.code == f"US-{text.upper()}"]

    def find(self, text: str) -> "Region":
        wanted, postcode = _fold(text), _POSTCODE.fullmatch(text.strip().upper())
        if region := self._codes.get(text.strip().casefold().replace("_", "-")):
            return region
        for index in (self._names, self._loose_codes, self._endings):
            found = index.get(wanted, [])
            if len(found) == 1:
                return found[0]
            if found:
                raise InputError(
                    f"The region {text!r} could be {_listed(found)}.", "Give one of those codes."
                )
        if postcode:
            outward = postcode[2]
            return self._regions["GB"].part(f"GB:{outward}", f"postcode {outward}", "postcode")
        spellings = {**self._endings, **self._loose_codes, **self._names}
        close = difflib.get_close_matches(wanted, spellings, 4, cutoff=0.65)
        near = [region for spelling in close for region in spellings[spelling]]
        near = list(dict.fromkeys((self.search(text)[:3] if wanted else []) + near))[:5]
        raise InputError(
            f"Unknown region {text!r}.",
            (f"Did you mean {_listed(near)}?\n" if near else "")
            + "`ecosched regions` lists them all.",
        )
