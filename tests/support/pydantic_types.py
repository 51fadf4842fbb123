"""Types as pydantic's users write them. None has a validator function of its own, which no schema could show."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import ipaddress
import pathlib
import re
import uuid
import zoneinfo
from typing import Annotated, Any, Generic, Literal, NamedTuple, NotRequired, TypeVar

import pydantic as p
from pydantic import BaseModel, ConfigDict, Field, StringConstraints
from typing_extensions import TypeAliasType, TypedDict

T = TypeVar("T")


class Colour(enum.Enum):
    RED, GREEN, BLUE = "red", "green", "blue"


class Level(enum.IntEnum):
    LOW, HIGH = 1, 10


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    barks: bool = True


class Lizard(BaseModel):
    kind: Literal["lizard", "gecko"]
    scales: bool


class BlackCat(Cat):
    coat: Literal["black"] = "black"


class WhiteCat(Cat):
    coat: Literal["white"] = "white"


class First(BaseModel):
    version: Literal[1] = 1


class Second(BaseModel):
    version: Literal[2] = 2
    level: Level


class Red(BaseModel):
    colour: Literal[Colour.RED] = Colour.RED


class Blue(BaseModel):
    colour: Literal[Colour.BLUE] = Colour.BLUE


class Tree(BaseModel):
    value: int
    children: list["Tree"] = []


class Link(BaseModel):
    value: int
    next: "Link | None" = Field(None, description="The rest")


class Number(BaseModel):
    op: Literal["number"] = "number"
    value: int


class Sum(BaseModel):
    op: Literal["sum"] = "sum"
    terms: list[Annotated["Number | Sum", Field(discriminator="op")]]


class Author(BaseModel):
    books: list["Book"]


class Book(BaseModel):
    author: Author | None


class Page(BaseModel, Generic[T]):
    items: list[T]
    total: p.NonNegativeInt


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str = ""
    size: int = 0


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, int]
    name: str


class Aliased(BaseModel):
    sender: str = Field(alias="from")
    odd: int = Field(alias='a/b~c "é"')


class Keywords(BaseModel):
    type: str
    properties: dict[str, int]
    required: list[str]
    pattern: str = "("
    format: Colour = Colour.RED


class Documented(BaseModel):
    old: int = Field(0, deprecated=True, examples=[{"$ref": "nowhere"}], json_schema_extra={"x-unit": "m"})
    cat: Cat = Field(Cat(), description="A reference with siblings")


class Frozen(BaseModel, frozen=True):
    x: bool


class Movie(TypedDict):
    title: str
    year: NotRequired[int]


class Point(NamedTuple):
    x: int
    y: float = 0


@dataclasses.dataclass
class Interval:
    start: datetime.date
    days: int = 1


class Tags(p.RootModel[list[str]]):
    pass


class Lookaheads(BaseModel):
    model_config = ConfigDict(regex_engine="python-re")
    password: str = Field(pattern=r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d).{8,12}$")
    slug: str = Field(pattern=r"^(?!-)(?!.*--)[a-c-]{1,8}(?<!-)$")


class Backreference(BaseModel):
    model_config = ConfigDict(regex_engine="python-re")
    quoted: str = Field(pattern=r"""^(['"])[a-z]*\1$""")


Nested = TypeAliasType("Nested", "int | list[Nested] | dict[str, Nested]")
Pet = Annotated[Cat | Dog | Lizard, Field(discriminator="kind")]


def text(pattern=None, **rules):
    return Annotated[str, StringConstraints(pattern=pattern, **rules)]


def having(kind, **rules):
    return Annotated[kind, Field(**rules)]


FIELDS = {
    "str": str,
    "int": int,
    "float": float,
    "bool": bool,
    "None": None,
    "Any": Any,
    "JsonValue": p.JsonValue,
    "optional": int | None,
    "union": int | str | list[bool],
    "Literal": Literal["a", "b"],
    "mixed Literal": Literal["a", 1, True, None],
    "Literal of a large int": Literal[2**62 + 1],
    "Literal of floats": Literal[0.1, 1e-7, -2.5],
    "Enum": Colour,
    "IntEnum": Level,
    "StrictInt": p.StrictInt,
    "StrictFloat": p.StrictFloat,
    "PositiveInt": p.PositiveInt,
    "NegativeInt": p.NegativeInt,
    "PositiveFloat": p.PositiveFloat,
    "NegativeFloat": p.NegativeFloat,
    "NonPositiveFloat": p.NonPositiveFloat,
    "FiniteFloat": p.FiniteFloat,
    "int in a range": having(int, ge=-5, le=120),
    "int64": having(int, ge=-(2**63), le=2**63 - 1),
    "uint64": having(int, ge=0, lt=2**64),
    "int above 2**60": having(int, gt=2**60),
    "multiple of 5": having(int, multiple_of=5),
    "multiple of 7 in a range": having(int, multiple_of=7, gt=0, lt=100),
    "probability": having(float, ge=0, le=1),
    "open interval": having(float, gt=0, lt=1),
    "latitude": having(float, ge=-90, le=90),
    "narrow float": having(float, gt=0.25, lt=0.255),
    "tiny float": having(float, gt=1e-9, le=1e-3),
    "huge float": having(float, ge=-1e300, le=1e300),
    "halves": having(float, multiple_of=0.5, ge=0, le=5),
    "cents": having(float, multiple_of=0.01, ge=0, le=1000),
    "Decimal": decimal.Decimal,
    "Decimal with places": having(decimal.Decimal, max_digits=6, decimal_places=2),
    "positive Decimal": having(decimal.Decimal, gt=0),
    "Fraction": fractions.Fraction,
    "complex": complex,
    "ByteSize": p.ByteSize,
    "short str": text(min_length=2, max_length=5),
    "long str": text(max_length=100_000),
    "digits": text(r"^\d{5}(-\d{4})?$"),
    "word": text(r"^\w+$"),
    "not a word": text(r"^\W\D\S$"),
    "spaces": text(r"^a\sb$"),
    "unanchored": text(r"ab+c"),
    "anchored alternatives": text(r"^cat$|^dog$|^x"),
    "letters": text(r"^\p{Lu}\p{Ll}+$"),
    "any case": text(r"(?i)^[a-f]{3}$"),
    "word boundary": text(r"\bcat\b"),
    "POSIX class": text(r"^[[:alpha:]]{2}[[:digit:]]$"),
    "named groups": text(r"^(?P<major>0|[1-9]\d*)\.(?P<minor>0|[1-9]\d*)$"),
    "ends of text": text(r"\A[a-z]+?\z"),
    "pattern and length": text(r"^[a-z]+(-[a-z]+)*$", min_length=3, max_length=8),
    "lookaheads": Lookaheads,
    "backreference": Backreference,
    "bytes": bytes,
    "short bytes": having(bytes, max_length=4),
    "Base64Bytes": p.Base64Bytes,
    "Base64UrlBytes": p.Base64UrlBytes,
    "SecretStr": p.SecretStr,
    "Json": p.Json[list[int]],
    "date": datetime.date,
    "time": datetime.time,
    "datetime": datetime.datetime,
    "AwareDatetime": p.AwareDatetime,
    "timedelta": datetime.timedelta,
    "ZoneInfo": zoneinfo.ZoneInfo,
    "UUID": uuid.UUID,
    "UUID1": p.UUID1,
    "UUID4": p.UUID4,
    "UUID7": p.UUID7,
    "Path": pathlib.Path,
    "Pattern": re.Pattern,
    "EmailStr": p.EmailStr,
    "NameEmail": p.NameEmail,
    "AnyUrl": p.AnyUrl,
    "HttpUrl": p.HttpUrl,
    "IPv4Address": ipaddress.IPv4Address,
    "IPv6Address": ipaddress.IPv6Address,
    "IPv4Interface": ipaddress.IPv4Interface,
    "IPv4Network": ipaddress.IPv4Network,
    "IPv6Network": ipaddress.IPv6Network,
    "IPvAnyAddress": p.IPvAnyAddress,
    "IPvAnyInterface": p.IPvAnyInterface,
    "list": list[int],
    "bare list": list,
    "bounded list": having(list[str], min_length=1, max_length=3),
    "long list": having(list[bool], max_length=100_000),
    "deque": collections.deque[int],
    "tuple": tuple[int, str, bool],
    "open tuple": tuple[float, ...],
    "empty tuple": tuple[()],
    "NamedTuple": Point,
    "set": set[str],
    "set of enums": set[Colour],
    "full set": having(set[Literal["a", "b", "c"]], min_length=3),
    "frozenset": frozenset[int],
    "set of models": set[Frozen],
    "dict": dict[str, int],
    "bare dict": dict,
    "bounded dict": having(dict[str, bool], min_length=1, max_length=2),
    "dict by enum": dict[Colour, int],
    "dict by Literal": dict[Literal["x", "y"], float],
    "dict by pattern": dict[text(r"^[a-z]{2}_\d$"), int],
    "dict by short key": dict[text(max_length=3), int],
    "dict by UUID": dict[uuid.UUID, bool],
    "dict by date": dict[datetime.date, int],
    "dict by int": dict[int, str],
    "Counter": collections.Counter[str],
    "TypedDict": Movie,
    "dataclass": Interval,
    "RootModel": Tags,
    "generic": Page[Cat],
    "extra forbidden": Closed,
    "typed extras": Open,
    "aliases": Aliased,
    "fields named as keywords": Keywords,
    "annotations": Documented,
    "union of models": Cat | Lizard,
    "discriminated union": Pet,
    "optional discriminated union": Pet | None,
    "list of a discriminated union": list[Pet],
    "nested discriminators": having(having(BlackCat | WhiteCat, discriminator="coat") | Dog, discriminator="kind"),
    "discriminator of ints": having(First | Second, discriminator="version"),
    "discriminator of enums": having(Red | Blue, discriminator="colour"),
    "recursive discriminated union": Sum,
    "tree": Tree,
    "linked list": Link,
    "mutual recursion": Author,
    "recursive alias": Nested,
}
MODELS = {name: p.create_model("Answer", value=(kind, ...)) for name, kind in FIELDS.items()}
MODELS |= {"a recursive root": Tree, "a list at the root": Tags, "a union at the root": p.RootModel[Pet]}
