"""Heads that would abort llama.cpp, or draft nonsense, are refused from their headers."""

import numpy as np
import pytest

from localspec.errors import LocalspecError
from localspec.models import generated
from localspec.models.generated.heads import assistant, dflash
from localspec.models.generated.targets import VOCABULARY, target
from localspec.models.generated.tokenizer import TOKENS
from localspec.models.gguf.local import open_model
from testkit.models.variants import Eagle, split_off_mtp
from testkit.pairs import Notices, resolved

EAGLE, REDUCED = Eagle().as_gguf(), Eagle(width=32, scored=100).as_gguf()
WITH_MTP = target("qwen35", mtp_layers=1)
BARE, SIDECAR = split_off_mtp(WITH_MTP)
IDS = REDUCED.weights["d2t"]
DSPARK = dflash("dspark")
REFUSALS = [
    ("llama", EAGLE.changed({"target_hidden_size": 128}), "a model 128 wide"),
    ("llama", dflash().changed({"embedding_length": 128}), "a model 128 wide"),
    ("qwen35", SIDECAR.changed({"embedding_length": 128}), "a model 128 wide"),
    ("gemma4", assistant().changed({"embedding_length_out": 128}), "a model 128 wide"),
    ("llama", EAGLE.changed(tokens=[*TOKENS, "more"]), f"has {VOCABULARY + 1} tokens"),
    ("llama", EAGLE.changed(tokens=TOKENS[::-1]), "first difference is token 0"),
    ("qwen2", EAGLE, "no taps for the hidden states of qwen2"),
    ("qwen2", dflash(), "no taps for the hidden states of qwen2"),
    ("llama", EAGLE.changed({"target_layers": [1, 2, 6]}), "reads layer 6"),
    ("llama", dflash().changed({"target_layers": [-1]}), "reads layer -1"),
    ("llama", dflash().changed({"target_layers": None}), "names no layers"),
    ("llama", EAGLE.changed({"target_layers": [1, 2]}), "reads 2 of the target's"),
    ("llama", EAGLE.changed({"block_count": 2}), "has 2 layers"),
    ("llama", EAGLE.changed({"attention.value_length": 16}), "differ in size"),
    ("llama", EAGLE.changed({"fc_norm": True, "norm_before_fc": True}), "both fc_norm and"),
    ("llama", REDUCED.changed(weights={"token_embd": None}), "borrows the target's embeddings"),
    ("llama", REDUCED.changed(weights={"output": None}), "borrows the target's output"),
    ("llama", REDUCED.changed(weights={"token_embd": np.ones((9, 32), "f4")}), "for only 9 of"),
    ("llama", REDUCED.changed(weights={"d2t": IDS.astype(np.int32)}), "type I64"),
    ("llama", REDUCED.changed(weights={"d2t": IDS + VOCABULARY}), "does not have"),
    ("llama", REDUCED.changed(weights={"d2t": IDS - np.arange(100)}), "holds offsets"),
    ("llama", dflash().changed(mask=None), "no mask token"),
    ("llama", dflash().changed({"block_size": 1}), "a block of 1"),
    ("llama", DSPARK.changed({"block_size": None}), "no size of block"),
    ("llama", DSPARK.changed(weights={"joint_proj": np.ones((2, 2), "f4")}), "recurrent Markov"),
    ("llama", dflash().changed({"lilicorr.hidden_size": 8}), "a LiliCorr head"),
    ("qwen3next", SIDECAR, "for qwen35 models, and the target is a qwen3next"),
    ("qwen35", SIDECAR.changed(weights={"blk.4.nextn.hnorm": None}), "lacks its weights"),
    ("qwen35", SIDECAR.changed({"nextn_predict_layers": None}), "declares 0 MTP layers"),
    ("qwen35", split_off_mtp(target("qwen35", mtp_layers=2))[1], "runs only one for qwen35"),
    ("llama", split_off_mtp(target("llama", mtp_layers=1))[1], "MTP layers of llama models"),
    ("llama", assistant(), "an assistant for Gemma 4"),
    ("gemma4", assistant().changed({"attention.key_length_swa": 64}), "key_length_swa is 64"),
    ("gemma4", assistant().changed({"attention.head_count_kv": [1, 1]}), "attend differently"),
]


def plan(folder, model, *drafts, reporter=None):
    opened = open_model(model.write(folder / "m.gguf"))
    return resolved(opened, *drafts, reporter=reporter)


@pytest.mark.parametrize(
    ("architecture", "head", "reason"), REFUSALS, ids=[reason for *_, reason in REFUSALS]
)
def test_a_head_that_does_not_suit_is_refused(tmp_path, architecture, head, reason):
    with pytest.raises(LocalspecError, match=f"^head cannot draft for m: .*{reason}"):
        plan(tmp_path, target(architecture), head.write(tmp_path / "head.gguf"))


@pytest.mark.parametrize(
    ("head", "kind"),
    [(EAGLE, "an EAGLE-3"), (dflash(2), "a DFlash"), (DSPARK, "a DSpark"), (SIDECAR, "an MTP")],
)
def test_a_head_is_no_target(tmp_path, head, kind):
    with pytest.raises(LocalspecError, match=f"is {kind} draft head.*give this to --draft"):
        plan(tmp_path, head, "auto")


def test_mtp_layers_without_weights_are_refused_by_name_and_passed_over_by_auto(tmp_path):
    hollow, notices = BARE.changed({"block_count": 5, "nextn_predict_layers": 1}), Notices()
    with pytest.raises(LocalspecError, match="declares MTP layers, but the file lacks"):
        plan(tmp_path, hollow, "mtp")
    with pytest.raises(LocalspecError, match="No MTP head is known"):
        plan(tmp_path, BARE, "mtp")
    assert plan(tmp_path, hollow, "auto", reporter=notices).specs == ()
    assert notices.text == ""


def test_auto_goes_on_without_an_inner_head_that_cannot_run(tmp_path):
    notices = Notices()
    drafting = plan(tmp_path, target("qwen35", mtp_layers=2), "auto", reporter=notices)
    assert drafting.lookup and not drafting.specs
    assert "runs only one for qwen35" in notices.text


def test_auto_prefers_the_inner_head_and_then_the_sidecar_named_like_the_target(tmp_path):
    (tmp_path / "MTP").mkdir()
    generated.assistant().write(tmp_path / "m-assistant.gguf")
    (tmp_path / "mtp-m.gguf").write_text("damaged")
    SIDECAR.write(tmp_path / "another-model-mtp-head.gguf")
    own = SIDECAR.write(tmp_path / "MTP" / "m-Q8_0.gguf")
    for model, expected in ((WITH_MTP, "mtp"), (BARE, str(own))):
        assert [each.info.reference for each in plan(tmp_path, model, "auto").specs] == [expected]
    assert plan(tmp_path, target("gemma4"), "auto").specs[0].name == "m-assistant"


def test_mtp_runs_alone_unless_lookup_is_named_too(tmp_path):
    assert not plan(tmp_path, WITH_MTP, "MTP").lookup
    both = plan(tmp_path, WITH_MTP, "mtp", "auto")
    assert both.lookup and len(both.specs) == 1 and both.request.values == ["auto", "mtp"]
