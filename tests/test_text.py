from hypothesis import given
from hypothesis import strategies as st

from rfs_dist.text import find_common_prefix


@given(st.text("ab"), st.lists(st.text("abé", max_size=3), min_size=1))
def test_find_common_prefix_returns_the_longest_prefix(prefix, suffixes):
    texts = [prefix + suffix for suffix in suffixes]
    candidates = (texts[0][:length] for length in range(len(texts[0]) + 1))
    common_prefixes = [item for item in candidates if all(text.startswith(item) for text in texts)]
    assert find_common_prefix(texts) == common_prefixes[-1]
