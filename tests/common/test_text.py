import pytest

from cupynn.common.text import decode

WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
@pytest.mark.parametrize("text", ["1\n", "1 2 3\n# café 点\n"])
def test_unicode(text, encoding, mark, line_end):
    assert decode((mark + text.replace("\n", line_end)).encode(encoding)) == text


@pytest.mark.parametrize(
    ("encoding", "comment"), [("cp1252", "café…"), ("latin-1", "ÿþ µm é"), ("gbk", "点云"), ("shift_jis", "点群表")]
)
def test_an_older_encoding_spoils_only_its_own_characters(encoding, comment):
    first, second = decode(f"# {comment}\n1 2 3".encode(encoding)).split("\n")
    assert first.startswith("# ") and second == "1 2 3"
