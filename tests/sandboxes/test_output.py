from hypothesis import given
from hypothesis import strategies as st

from miniswen.output import OutputBuffer


def collected(chunks, limit):
    buffer = OutputBuffer(limit)
    for chunk in chunks:
        buffer.write(chunk)
    return buffer.text()


def test_output_at_the_limit_is_whole_even_with_a_character_across_its_middle():
    assert collected(["ab€c".encode()], 6) == "ab€c"


def test_a_cut_is_marked_and_splits_no_character():
    assert collected(["€€€€".encode()], 8) == "€\n[... 6 bytes omitted ...]\n€"


@given(st.lists(st.text("abc", max_size=30), max_size=8))
def test_chunking_does_not_matter(chunks):
    whole = "".join(chunks)
    cut = f"{whole[:10]}\n[... {len(whole) - 20} bytes omitted ...]\n{whole[-10:]}"
    assert collected([chunk.encode() for chunk in chunks], 20) == (whole if len(whole) <= 20 else cut)
