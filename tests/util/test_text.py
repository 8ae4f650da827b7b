import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from modelkiln._util.text import decode

UNICODE = ["utf-8-sig", *(f"utf-{n}{order}" for n in (16, 32) for order in ("", "-le", "-be"))]


@given(st.text("Ġ▁｜Ã©±§模😀 \n{}a") | st.text())  # noqa: RUF001
@example("# ±±±§§§ ©®™ ÿ")
@example("coding: cp1252 é")
def test_unicode_is_read_as_it_was_written_however_much_it_looks_like_noise(content):
    for encoding in ("utf-8", *UNICODE):
        assert decode(f"{{ {content}".encode(encoding)) == f"{{ {content}", encoding


@pytest.mark.parametrize("content", ["// café", "// café\n", "“Größe” à 5 €"])
def test_windows_1252_is_read(content):
    assert decode(content.encode("cp1252")) == content


@pytest.mark.parametrize(
    "data", [b"%PDF \x81\x8d", "café".encode("utf-16")[:-1], b"\xef\xbb\xbfcaf\xe9"]
)
def test_what_is_not_text_or_belies_its_mark_is_refused(data):
    with pytest.raises(UnicodeError):
        decode(data)
