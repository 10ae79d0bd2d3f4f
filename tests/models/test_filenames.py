import pytest

from localspec.errors import LocalspecError
from localspec.models.gguf.filenames import choose_files

SHARDS = [f"Q6_K/m-Q6_K-0000{n}-of-00002.gguf" for n in (1, 2)]
REPO = [
    "README.md",
    "MTP/m-Q4_0.gguf",
    "dflash-m-Q8_0.gguf",
    "eagle3-m-Q8_0.gguf",
    "imatrix_x.gguf",
    "m-BF16.gguf",
    "m-DFlash.Q8_0.gguf",
    "m-IQ4_XS.gguf",
    "m-Q4_0.gguf",
    "m-Q4_0_4_4.gguf",
    "m-Q4_K_M.gguf",
    "m-Q6_K_L.gguf",
    "m-Q8_0.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-UD-Q5_K_XL.gguf",
    "m.mmproj-Q8_0.gguf",
    "mmproj-F16.gguf",
    "mtp-m-Q4_0.gguf",
    *SHARDS,
]


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (None, ["m-Q4_K_M.gguf"]),
        ("q4_0", ["m-Q4_0.gguf"]),
        ("Q8_0", ["m-Q8_0.gguf"]),
        ("UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("Q5_K_XL", ["m-UD-Q5_K_XL.gguf"]),
        ("Q6_K", SHARDS),
        (SHARDS[1], SHARDS),
        ("mtp-m-Q4_0.gguf", ["mtp-m-Q4_0.gguf"]),
    ],
)
def test_a_selector_picks_the_model_and_no_sidecar(selector, expected):
    assert choose_files("a/b", REPO, selector) == expected


@pytest.mark.parametrize(
    "names",
    [
        ["model.gguf", "mmproj.gguf"],
        ["big-MTP-Q4_K_M.gguf", "mmproj-Q4_K_M.gguf"],
        ["m-imatrix-Q2_K.gguf", "imatrix.gguf"],
        ["m-q4_0.gguf", "m-q4_0-00001-of-00002.gguf", "m-q4_0-00002-of-00002.gguf"],
    ],
)
def test_a_repository_with_one_model_needs_no_selector(names):
    assert choose_files("a/b", names, None) == names[:1]


@pytest.mark.parametrize(
    ("names", "selector", "message"),
    [
        (REPO, "F16", "has no F16 file. Choose from: .*BF16"),
        (REPO, "other.gguf", "has no file other.gguf"),
        (REPO[:-1], "Q6_K", "lacks the shard .*00002-of"),
        (["model.safetensors"], None, "holds no GGUF"),
        (["1b-Q8_0.gguf", "8b-Q8_0.gguf"], "Q8_0", "Several files.*a/b:1b-Q8_0.gguf"),
    ],
)
def test_no_single_match_is_explained(names, selector, message):
    with pytest.raises(LocalspecError, match=message):
        choose_files("a/b", names, selector)


@pytest.mark.parametrize(
    ("quant", "selector"),
    [("MXFP4_MOE", "MXFP4_MOE"), ("MXFP4_MOE", "mxfp4"), ("MXFP4_MOE", None), ("fp16", "fp16")],
)
def test_a_quant_is_found_as_its_file_spells_it(quant, selector):
    assert choose_files("a/b", [f"m-{quant}.gguf", "m-Q8_0.gguf"], selector) == [f"m-{quant}.gguf"]
