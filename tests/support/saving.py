"""Ways in which editors and shells save a text that is UTF-8 with LF."""

import codecs


def crlf(text):
    return text.replace("\n", "\r\n")


SAVED = {
    "clean": str.encode,
    "crlf": lambda text: crlf(text).encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "two-boms": lambda text: ("\ufeff" + text).encode("utf-8-sig"),
    "powershell": lambda text: codecs.BOM_UTF16_LE + crlf(text).encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
}

WITHOUT_MARK = {
    "utf-16-le-bare": lambda text: text.encode("utf-16-le"),
    "utf-16-be-bare": lambda text: text.encode("utf-16-be"),
}
