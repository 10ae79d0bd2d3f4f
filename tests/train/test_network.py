"""A head learns, and llama.cpp runs the exported file as PyTorch ran the network."""

import numpy as np
import pytest
import torch

from localspec.drafters.kinds.eagle import eagle_title
from localspec.engine.spec_decode.policy import FixedPolicy
from localspec.models import generated
from localspec.models.generated.heads import TAPS
from localspec.models.generated.targets import WIDTH
from localspec.models.gguf.local import open_model
from localspec.reporting import Reporter
from localspec.selftest.steering import text_of
from localspec.train.data.batches import make_batch
from localspec.train.data.features import row_type
from localspec.train.head.export import OUTPUT, export_head
from localspec.train.optim.loss import draft_loss
from localspec.train.optim.trainer import Trainer
from localspec.train.workspace import Workspace
from testkit.clients.commands import posix_only
from testkit.models import reference
from testkit.models.heads import NORMS_OF_3_1, convert
from testkit.models.variants import Eagle
from testkit.pairs import home_at, load_pair
from testkit.steering import Watching, drafter_of, reply
from testkit.training import CPU, cached, initial_head, network_of

TOLERANCE = 0.02


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Its next token depends mostly on its last."""
    folder = tmp_path_factory.mktemp("training")
    return generated.target("llama", context=0.2).write(folder / "target.gguf")


@pytest.fixture(scope="module")
def features(target):
    with home_at(target.parent):
        return cached(target.parent / "features", target)


@pytest.fixture
def untrained(target, features, tmp_path):
    return network_of(initial_head(tmp_path / "start.gguf", target, features), target, features)


@pytest.fixture
def batch(features):
    sample = features.samples[0]
    return make_batch([(features.read(sample), sample.first)], CPU.place)


def drafted_in_llama_cpp(target, head):
    """(text, draft, logits) for each proposal of a reply, after accepted and rejected steps."""
    with load_pair(target, head, length=3, fit=False, threads=1) as pair:
        watcher, prompt = Watching(drafter_of(pair)), text_of(90)
        pair.engine.policy = FixedPolicy()
        watcher.truth = [*prompt, *reply(pair, prompt, 12).tokens]
        pair.engine.policy = FixedPolicy(3, None, [watcher])
        reply(pair, prompt, 12)
    return watcher.seen


@torch.no_grad()
def errors_by_depth(network, target, seen):
    errors, longest = {}, seen[-1][0]
    states = reference.target_states(target, longest, TAPS)
    for text, draft, logits in seen:
        # Another text goes first, which this one must not attend to.
        texts = [np.zeros(length, row_type(3 * WIDTH)) for length in (5, len(text) + len(draft))]
        texts[1]["token"] = [*text, *draft]
        batch = make_batch([(texts[0], 1), (texts[1], len(text) - 1)], CPU.place)
        batch.states[:4] = 1
        batch.states[4 : 3 + len(text)] = torch.tensor(states[: len(text) - 1])
        proposals = list(network.unroll(batch, len(draft) + 1, lambda rows, _: rows >= 0))
        rows, expected = proposals[len(draft)]
        ids, (expected,) = network.ids.numpy(), expected[rows == len(batch.tokens) - 1].numpy()
        assert np.isneginf(np.delete(logits, ids)).all()
        depth = len(draft) + 1
        errors[depth] = max(errors.get(depth, 0), np.abs(logits[ids] - expected).max())
    assert sorted(errors) == [1, 2, 3]
    return errors


def trained(target, features, folder, **design):
    torch.manual_seed(0)
    start = initial_head(folder / "start.gguf", target, features, **design)
    network = network_of(start, target, features)
    trainer = Trainer(network, features, CPU, is_new=True)
    before = trainer._acceptance()
    assert trainer.run(600, Workspace("features", "head"), Reporter())  # It ends by its epochs.
    network.load_arrays(trainer.best)
    return start, network, trainer, before


@pytest.mark.parametrize(
    ("title", "design"),
    [
        ("EAGLE 3.1", {}),
        ("EAGLE-3", {"with_norms": False}),
        ("EAGLE 3.1", {"width": 32, "vocabulary": 224}),
    ],
)
def test_a_head_learns_and_its_file_gives_the_same_logits(
    target, features, tmp_path, title, design
):
    start, network, trainer, before = trained(target, features, tmp_path, **design)
    first, second, *_ = trainer.progress.acceptance
    assert before[0] < 0.02 and first > 0.35
    assert second > 0.1 or "width" in design  # Fifty steps teach a narrow head only one proposal.

    head = tmp_path / "head.gguf"
    export_head(start, trainer.best | {OUTPUT: start.read_rows(OUTPUT)}, head, "F32")
    assert eagle_title(open_model(head, as_draft=True)) == title
    exact = drafted_in_llama_cpp(target, head)
    assert max(errors_by_depth(network, target, exact).values()) < TOLERANCE

    export_head(start, trainer.best, head)
    quantized = drafted_in_llama_cpp(target, head)
    assert max(errors_by_depth(network, target, quantized).values()) < 0.3
    # The F32 comparison can tell the two variants apart, at the depths where each norm acts.
    option = network._option
    for key, depth in (("fc_norm", 1), ("norm_output", 2)):
        network._option = lambda name, key=key: not option(name) if name == key else option(name)
        assert errors_by_depth(network, target, exact)[depth] > TOLERANCE


ROPES = {
    "linear": {"rope_type": "linear", "factor": 4},
    "yarn": {"rope_type": "yarn", "factor": 8, "original_max_position_embeddings": 64},
    "llama3": {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 64},
}


@pytest.mark.parametrize(
    ("options", "rope"),
    [
        ({}, None),
        ({"norm_before_fc": True, "scored": 100}, "yarn"),
        ({"norm_before_residual": True, "width": 32, "scored": 100}, "llama3"),
        (NORMS_OF_3_1, "linear"),
    ],
)
def test_a_published_head_is_read_and_written_unchanged(target, features, tmp_path, options, rope):
    checkpoint = Eagle(**options)
    checkpoint.layer["rope_scaling"] = ROPES.get(rope)
    convert(checkpoint.write(tmp_path / "checkpoint", "speculators"), tmp_path / "theirs.gguf")
    start = open_model(tmp_path / "theirs.gguf", as_draft=True)
    network = network_of(start, target, features)
    export_head(start, network.arrays(), tmp_path / "ours.gguf", "F32")
    for head in ("theirs.gguf", "ours.gguf"):
        seen = drafted_in_llama_cpp(target, tmp_path / head)
        assert max(errors_by_depth(network, target, seen).values()) < TOLERANCE


def test_fine_tuning_improves_a_head(target, features, tmp_path):
    start = open_model(Eagle(scored=250).as_gguf().write(tmp_path / "h.gguf"), as_draft=True)
    trainer = Trainer(network_of(start, target, features), features, CPU, is_new=False)
    before = trainer._acceptance()[0]
    trainer.run(600, Workspace("features", "head"), Reporter())
    assert trainer.progress.acceptance[0] > before + 0.04


def test_later_proposals_train_the_state_that_they_are_fed(untrained, batch):
    batch.states.requires_grad_()
    origin = int(batch.scored[5])
    *_, (rows, logits) = untrained.unroll(batch, 3, lambda rows, _: rows >= 0)
    logits[rows == origin + 2].square().sum().backward()
    reads = batch.states.grad.abs().sum(1) > 0
    assert reads[: origin + 1].all() and not reads[origin + 1 :].any()


def test_the_loss_is_against_the_whole_distribution(untrained, batch):
    ((rows, logits),) = untrained.unroll(batch, 1, lambda rows, _: rows < 0)
    dense = torch.zeros_like(logits).scatter_add(1, batch.ids[rows], batch.odds[rows])
    expected = torch.nn.functional.cross_entropy(logits, dense)
    assert draft_loss(untrained, batch)[1] == pytest.approx(expected.item(), rel=1e-4)
    assert (dense > 0.01).sum(1).float().mean() > 2


def test_a_checkpoint_restores_the_run_and_a_damaged_one_is_refused(target, features, tmp_path):
    workspace = Workspace("features", "head")
    start, _, trainer, _ = trained(target, features, tmp_path)
    again = Trainer(network_of(start, target, features), features, CPU, is_new=True)
    assert again.resume(workspace.checkpoint)
    assert again.progress == trainer.progress
    assert workspace.trained_seconds == trainer.progress.seconds
    assert all(np.array_equal(again.best[name], array) for name, array in trainer.best.items())
    assert all(optimizer.state for optimizer in again._optimizers)

    whole = workspace.checkpoint.read_bytes()
    for damaged in (b"", whole[: len(whole) // 2]):
        workspace.checkpoint.write_bytes(damaged)
        assert not again.resume(workspace.checkpoint)


def test_training_that_only_harms_a_head_leaves_it_as_it_was(target, features, tmp_path):
    _, network, trainer, _ = trained(target, features, tmp_path)
    harmful = Trainer(network, features, CPU, is_new=False)
    harmful._rate = 5.0
    harmful.run(600, Workspace("features", "another"), Reporter())
    assert harmful._acceptance()[0] < 0.9 * trainer.progress.acceptance[0]
    assert harmful.progress.acceptance == trainer.progress.acceptance
    assert all(np.allclose(harmful.best[name], array) for name, array in trainer.best.items())


@posix_only
def test_a_full_disk_is_reported_as_such_and_leaves_the_last_checkpoint(untrained, features):
    import resource

    workspace = Workspace("features", "head")
    trainer = Trainer(untrained, features, CPU, is_new=True)
    trainer.run(0, workspace, Reporter())
    whole, limits = workspace.checkpoint.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            trainer.run(0, workspace, Reporter())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert workspace.checkpoint.read_bytes() == whole
