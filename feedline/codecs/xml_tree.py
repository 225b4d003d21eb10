"""XML as a tree that knows its lines. Entities are refused, as one can stand for gigabytes or for another file."""

from dataclasses import dataclass, field
from xml.parsers import expat

from feedline.codecs.guard import Encoded, parsing
from feedline.errors import UnsupportedError


@dataclass
class Element:
    """An XML element, and the line on which it starts."""

    tag: str
    line: int
    text: str = ""
    children: list["Element"] = field(default_factory=list)

    def all(self, tag: str) -> list["Element"]:
        """The children of this tag."""
        return [child for child in self.children if child.tag == tag]

    def text_of(self, *tags: str) -> str:
        """The text of the first element at this path below, or "" if there is none."""
        if not tags:
            return self.text.strip()
        children = self.all(tags[0])
        return children[0].text_of(*tags[1:]) if children else ""


def decode_xml(content: Encoded) -> Element:
    parser = expat.ParserCreate()
    unfinished = [Element("", 0)]

    def start(tag: str, _: object) -> None:
        element = Element(tag, parser.CurrentLineNumber)
        unfinished[-1].children.append(element)
        unfinished.append(element)

    def add_text(text: str) -> None:
        unfinished[-1].text += text

    def refuse_entity(name: str, *_: object) -> None:
        raise UnsupportedError(
            f"its line {parser.CurrentLineNumber} declares the XML entity {name!r}, and entities are not read. Write "
            "its text in its place"
        )

    parser.buffer_text = True
    parser.StartElementHandler = start
    parser.EndElementHandler = lambda _: unfinished.pop()
    parser.CharacterDataHandler = add_text
    parser.EntityDeclHandler = refuse_entity
    with parsing("it is damaged XML"):
        parser.Parse(bytes(content), True)
    return unfinished[0].children[0]
