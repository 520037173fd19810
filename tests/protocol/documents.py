"""Random JSON, in the spellings that clients use."""

import json

from hypothesis import settings
from hypothesis import strategies as st

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)

# Text that looks like the JSON around it.
texts = st.lists(
    st.sampled_from(
        ['"', "\\", "}", "]", "]]", ",", "\n\n", "é", '"input_token_logprobs":[', '"input_ids":[', "abort"]
    ),
    max_size=5,
).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**62), 2**62) | st.floats(-1e9, 1e9) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


@st.composite
def spelled(draw, document):
    shuffled = dict(draw(st.permutations(list(document.items()))))
    style = draw(st.sampled_from([{}, {"separators": (",", ":")}, {"indent": 1}, {"separators": (" ,\r\n", " :\t")}]))
    margin = st.sampled_from(["", " ", "\r\n"])
    return (draw(margin) + json.dumps(shuffled, ensure_ascii=draw(st.booleans()), **style) + draw(margin)).encode()
