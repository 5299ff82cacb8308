"""What the header of a column says about it."""

import re

_BETWEEN_WORDS = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")

_FILE_HEADER = re.compile(
    r"(image|img|picture|pic|photo)s?(file)?(name|path|id|url)?s?"
    r"|(file|f)(name|path|id)s?|files?|(rel|relative|full)?paths?|url"
)
_ID_HEADER = re.compile(r"id|idcode|name|uuid|key")
_LABEL_HEADER = re.compile(r"(label|class|target|tag|choice)(s|es)?|categor(y|ies)|groundtruth")
_LABEL_WORD = re.compile(r"(label|class|target|tag)(s|es)?|categor(y|ies)|classname|classid")
_FIELD_HEADER = re.compile(r"diagnosis|dx|species|breed")
# What annotation tools, pandas, spreadsheets and `ringdance predict` add to a table.
_BOOKKEEPING = re.compile(
    r"id|idx|index|rowid|nr|unnamed\d*|annotationid|annotator|completedby|agreement|timestamp"
    r"|createdat|updatedat|leadtime|(image|img)?(width|height)|[xy](min|max)|k?fold"
    r"|confidences?\d*|probabilit(y.*|ies)"
)
_BOOKKEEPING_OR_CLASS = re.compile(
    r"row|no|number|date|time|(comment|note|remark)s?|caption|text|description|licen[cs]e"
)
_SUBJECT_WORD = re.compile(
    r"(patient|subject|sender|user|person|participant|individual|animal|lesion|video|session|case"
    r"|study|author|photographer|group|site|slide|specimen)(id)?"
)


def _words(header: str) -> list[str]:
    return [word.casefold() for word in _BETWEEN_WORDS.split(header) if word]


def letters(header: str) -> str:
    """Return the form in which "File name", fileName and FILE_NAME are equal."""
    return "".join(_words(header))


def file_rank(header: str) -> int:
    """2 if the header says that the column names files, 1 if it may, and otherwise 0."""
    if _FILE_HEADER.fullmatch(letters(header)):
        return 2
    return int(bool(_ID_HEADER.fullmatch(letters(header))))


def label_rank(header: str) -> int:
    """3 for a header such as "label", 2 for "class_name", 1 for "species", and otherwise 0."""
    if _LABEL_HEADER.fullmatch(letters(header)):
        return 3
    if any(map(_LABEL_WORD.fullmatch, _words(header))):
        return 2
    return int(bool(_FIELD_HEADER.fullmatch(letters(header))))


def is_bookkeeping(header: str) -> bool:
    """Whether the column's cells name no classes, as a row's number or its annotator does not."""
    return bool(_BOOKKEEPING.fullmatch(letters(header))) or may_name_class(header)


def may_name_class(header: str) -> bool:
    """Whether a header of bookkeeping may also be a class, as "date" is among fruit."""
    return bool(_BOOKKEEPING_OR_CLASS.fullmatch(letters(header)))


def share_a_word(headers: list[str]) -> bool:
    """Whether the headers are made to one pattern, as label_cat and label_dog are."""
    return bool(set.intersection(*(set(_words(header)) for header in headers)))


def names_subjects(header: str) -> bool:
    """Whether the column seems to say who or what an image shows, as patient_id does."""
    words = _words(header)
    if not words or not _SUBJECT_WORD.fullmatch(words[0]):
        return False
    return set(words[1:]) <= {"id", "no", "nr", "number", "name", "code", "uid"}


def is_known(header: str) -> bool:
    """Whether a cell reads as the header of a column of files, labels or splits."""
    is_split = letters(header) in ("split", "set", "subset")
    return is_split or file_rank(header) > 0 or label_rank(header) == 3
