"""Columns of free text, mostly under a tiny BERT with random weights."""

import json
import pickle
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.decomposition import PCA

import ldr
from ldr import launcher
from ldr.cli import main
from ldr.data.encoding import embedder, pretrained, text
from ldr.data.encoding.embedder import UNIT
from ldr.data.encoding.pretrained import Pretrained
from ldr.errors import LDRError
from ldr.training import cluster
from tests.processes import Child
from tests.support import ROOT, fit, log_loss, prepared, shared, table, trainer
from tests.training.test_ranks import torchrun

transformers = pytest.importorskip("transformers")

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = ["good", "bad", "the", "shoe", "lamp", "was", "very", "and", "my", "it", "book", "tea"]
TEXTS = ["good", "the lamp was very bad and my tea was very good", "my book", "it was bad tea"]


def reviews(tasks=6, rows=40, seed=0):
    """One word of each review gives its label away."""
    frame, rng = table(tasks, rows, seed=seed), np.random.default_rng(seed)
    fillers = (" ".join(rng.choice(WORDS[2:], rng.integers(3, 8))) for _ in frame.index)
    return frame.assign(
        review=[f"{x} {WORDS[1 - y]}" for x, y in zip(fillers, frame.label, strict=True)]
    )


FRAME = reviews()


def save_bert(folder, seed=0, gain=1):
    torch.manual_seed(seed)
    vocabulary = {
        x: i for i, x in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
    }
    sizes = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 24}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    model = transformers.BertModel(config, add_pooling_layer=False)
    model.encoder.layer[-1].output.LayerNorm.weight.data *= gain
    model.save_pretrained(folder)
    transformers.BertTokenizer(vocabulary).save_pretrained(folder)
    return str(folder)


def describe(folder, pooling, *others, **settings):
    """Make it a folder of sentence-transformers."""
    kinds = {"": "Transformer", "1_Pooling": "Pooling"} | {f"2_{x}": x for x in others}
    modules = [{"path": k, "type": f"sentence_transformers.models.{x}"} for k, x in kinds.items()]
    Path(folder, "1_Pooling").mkdir()
    Path(folder, "1_Pooling/config.json").write_text(json.dumps(pooling))
    Path(folder, "modules.json").write_text(json.dumps(modules))
    Path(folder, "sentence_bert_config.json").write_text(json.dumps(settings))


def one_by_one(name, texts, pool=lambda x: x.mean(0), most=24, kind=None):
    """Unit embeddings in float32, with no batches and so no padding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = (kind or transformers.AutoModel).from_pretrained(name)
    tokens = (tokenizer(x, truncation=True, max_length=most, return_tensors="pt") for x in texts)
    found = np.array([pool(model(x["input_ids"])[0][0].detach().numpy()) for x in tokens])
    return found / np.linalg.norm(found, axis=1, keepdims=True)


def embed(name, texts):
    return Pretrained.find(name).load()(texts) / UNIT


def forget():
    """As a new process would have."""
    pretrained._load.cache_clear()


@pytest.fixture(autouse=True)
def _no_encoder_is_loaded():
    forget()


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def own(bert):
    """A copy that a test may change, under a relative name."""
    return str(shutil.copytree(bert, "own"))


@pytest.fixture(scope="module")
def model(bert):
    return fit(FRAME, 100, {"text": ["review"], "encoder": bert}).fitted


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        (None, lambda x: x.mean(0)),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
        ({"pooling_mode_max_tokens": True}, lambda x: x.max(0)),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda x: x.sum(0)),
        ({"pooling_mode_weightedmean_tokens": True}, lambda x: np.arange(1, len(x) + 1) @ x),
        ({"pooling_mode": "lasttoken"}, lambda x: x[-1]),
        ({"pooling_mode": ["cls", "mean"]}, lambda x: np.r_[x[0], x.mean(0)]),
    ],
)
def test_the_folders_pooling_and_length_are_followed(own, pooling, pool):
    if pooling:
        describe(own, pooling, "Normalize", max_seq_length=8)
    texts = [*TEXTS, "good tea " * 40]
    expected = one_by_one(own, texts, pool, 8 if pooling else 24)
    np.testing.assert_allclose(embed(own, texts), expected, atol=3e-5)


@pytest.mark.parametrize("family", ["GPT2", "T5"])
def test_a_decoder_and_the_encoder_of_a_pair_embed_too(own, family):
    if family == "T5":
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        transformers.T5Model(transformers.T5Config(vocab_size=20, **sizes)).save_pretrained(own)
    else:
        config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2)
        transformers.GPT2LMHeadModel(config).save_pretrained(own)
    expected = one_by_one(own, TEXTS, kind=transformers.T5EncoderModel if family == "T5" else None)
    np.testing.assert_allclose(embed(own, TEXTS), expected, atol=3e-5)


def test_minilm_by_name_is_pinned_and_gives_the_same_bits_in_any_batch():
    texts = [*TEXTS, "Très bon café ☕", "A long story about tea. " * 60]
    together, found = embed(MINILM, texts), Pretrained.find(MINILM)
    np.testing.assert_allclose(together, one_by_one(MINILM, texts, most=256), atol=3e-5)
    assert found.name == MINILM and re.fullmatch("[0-9a-f]{40}", found.revision)
    forget()
    assert np.array_equal([found.load()([x])[0] / UNIT for x in texts], together)


def test_an_encoder_from_the_hub_is_fetched_only_if_the_cache_lacks_it(monkeypatch):
    found, asked = Pretrained.find(MINILM), []

    def offline(name, revision, **_):
        asked.append((name, revision))
        raise OSError("no network")

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    assert found.load()(TEXTS).shape == (4, 384) and not asked
    forget()
    with pytest.raises(LDRError, match=r"The model's text encoder.*cannot be fetched"):
        replace(found, revision="0" * 40).load()
    assert asked == [(MINILM, "0" * 40)]


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_same_bits_as_a_cpu(bert, monkeypatch):
    on_gpu = embed(bert, FRAME["review"].tolist())
    assert Pretrained.find(bert).load()._model.device.type == "cuda"
    forget()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert np.array_equal(embed(bert, FRAME["review"].tolist()), on_gpu)


def test_each_distinct_text_is_embedded_once_among_texts_of_its_length(bert, monkeypatch):
    monkeypatch.setattr(embedder, "_BATCH_TOKENS", {"cpu": 100, "cuda": 100})
    masks, frame = [], pd.concat([FRAME, FRAME])
    Pretrained.find(bert).load()._model.register_forward_pre_hook(
        lambda _, __, given: masks.append(given["attention_mask"]), with_kwargs=True
    )
    fit(frame, 3, {"text": ["review"]}, encoder=bert).fitted.predict(frame)
    assert sum(map(len, masks)) == frame["review"].nunique()
    assert all(mask[0].all() and mask.numel() <= 100 for mask in masks)
    assert sum(mask.sum() for mask in masks) > 0.95 * sum(mask.numel() for mask in masks)


def test_chunks_and_a_short_memory_change_nothing(bert, monkeypatch):
    expected = prepared(FRAME, text=["review"], encoder=bert).train.inputs
    forget()
    monkeypatch.setattr(text, "_CHUNK_TEXTS", 50)
    monkeypatch.setattr(embedder, "_TOKENISED_TEXTS", 20)
    monkeypatch.setattr(embedder, "_REMEMBERED_NUMBERS", 16 * 10)
    assert torch.equal(prepared(FRAME, text=["review"], encoder=bert).train.inputs, expected)
    assert len(Pretrained.find(bert).load()._known) == 10


def test_the_inputs_are_principal_components_of_the_training_texts_alone(bert):
    schema = prepared(FRAME, text="review", encoder=bert, features=["review"]).schema
    inputs = schema.inputs(schema.read(FRAME)).numpy()
    training = one_by_one(bert, FRAME.query("split == 'train'")["review"].unique())
    pca = PCA(15).fit(training)  # the last layer's norm takes one dimension
    expected = pca.transform(one_by_one(bert, FRAME["review"]))
    expected *= np.sqrt(12 / pca.transform(training).var(0).sum())
    np.testing.assert_allclose(inputs[:, :8], expected[:, :8], atol=0.02)
    np.testing.assert_allclose(*(np.linalg.norm(x, axis=1) for x in (inputs, expected)), rtol=1e-3)


def test_the_scale_of_the_embeddings_does_not_matter(bert):
    encoders = bert, save_bert("louder", gain=32)
    first, second = (prepared(FRAME, text=["review"], encoder=x) for x in encoders)
    assert first.schema.encoder != second.schema.encoder
    assert torch.equal(first.train.inputs, second.train.inputs)


def test_a_missing_text_is_flagged_and_otherwise_average(bert, model):
    gaps = FRAME.assign(review=[None, "", "  ", "NA", *FRAME["review"][4:]])
    schema = prepared(gaps, text=["review"], encoder=bert, features=["review"]).schema
    inputs = schema.inputs(schema.read(gaps))
    assert not inputs[:4, 1:].any() and inputs[4:, 1:].any(1).all()
    assert (inputs[:4, 0] > 0).all() and (inputs[4:, 0] < 0).all()
    assert model.predict(FRAME.assign(review=np.nan))["prediction"].between(0, 1).all()
    assert model.predict(FRAME[:0]).empty


def test_a_column_with_nothing_to_tell_is_left_out(bert):
    frame = FRAME.assign(none="", same="good", some=np.resize(["", "good"], len(FRAME)))
    found = prepared(frame, text=["review", "none", "same", "some"], encoder=bert)
    assert found.left_out == {"none": "empty", "same": "constant"}
    assert found.schema.features[-1].width == 1 and found.train.inputs.isfinite().all()


def test_heads_see_the_other_columns_and_then_the_first_text(bert):
    frame = FRAME.assign(title=FRAME["review"].str[:8], shop=np.resize(range(60), len(FRAME)))
    data = ldr.TaskDataModule(frame, text=["title", "review"], categorical=["shop"], split="")
    network = ldr.LDRModule(encoder=bert, direct_inputs=10).architecture_for(data)
    names = [feature.name for feature in data.dataset.schema.features]
    assert names[-3:] == ["title", "review", "shop"] and network.direct == 10


def test_the_text_is_learned_from_and_a_saved_model_repeats_its_answers(model):
    assert log_loss(model, FRAME) < 0.5 * log_loss(fit(FRAME, 100).fitted, FRAME)
    model.save("run")
    expected = model.predict(FRAME)
    forget()
    assert {path.suffix for path in Path("run/model").iterdir()} == {".json", ".safetensors"}
    for copy in (ldr.load("run"), pickle.loads(pickle.dumps(model))):
        pd.testing.assert_frame_equal(copy.predict(FRAME), expected)


def test_adapting_learns_a_new_task_and_knows_rows_that_come_again(model):
    forget()
    rows = pd.concat([FRAME.query("task == 't0'"), reviews(1, seed=1).assign(task="new")])
    adapted = model.adapt(rows)
    assert adapted.report["status"].tolist() == ["unchanged", "new"]
    assert log_loss(adapted, rows) < 0.4


def test_init_keeps_the_encoder_and_may_find_it_in_another_place(model, own):
    later = fit(FRAME, 3, {"init": model}).fitted
    assert later.schema.features == model.schema.features
    moved = fit(FRAME, 3, {"init": model, "text": ["review"], "encoder": own}, encoder=own).fitted
    assert moved.schema.encoder.name == str(Path(own).resolve())
    conflicts = {"encoder": save_bert("other", 1), "text": ["colour"], "categorical": ["review"]}
    for key, value in conflicts.items():
        with pytest.raises(LDRError, match=f"{key} differs"):
            ldr.TaskDataModule(FRAME, init=model, **{key: value})


@pytest.mark.parametrize("numeric", [False, True])
def test_the_module_or_the_data_may_name_the_encoder(bert, numeric):
    frame = FRAME.assign(label=FRAME["label"] + numeric * FRAME["x1"])
    by_data = fit(frame, 5, {"text": ["review"], "encoder": bert})
    by_module = fit(frame, 5, {"text": ["review"]}, encoder=Path(bert))
    expected = by_data.fitted.predict(frame)
    pd.testing.assert_frame_equal(by_module.fitted.predict(frame), expected)
    by_module.trainer.save_checkpoint("last.ckpt")
    forget()
    restored = ldr.LDRModule.load_from_checkpoint("last.ckpt")
    pd.testing.assert_frame_equal(restored.fitted.predict(frame), expected)
    trainer(8).fit(restored, ldr.TaskDataModule(frame, text=["review"]), ckpt_path="last.ckpt")
    assert restored.global_step == 8


def test_a_conflict_between_the_module_and_the_data_is_refused(bert):
    with pytest.raises(LDRError, match="but the data is embedded by"):
        fit(FRAME, 3, {"text": ["review"], "encoder": bert}, encoder=save_bert("other", 1))
    with pytest.raises(LDRError, match=r"nothing to embed.*data\.text"):
        fit(FRAME, 3, encoder=bert)
    with pytest.raises(LDRError, match=r"data\.text needs a pretrained encoder"):
        fit(FRAME, 3, {"text": ["review"]})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"text": []}, "data.text, which lists none"),
        ({"text": ["reviews"]}, "(?s)has no column 'reviews'. Did you mean.*Check data.text"),
        ({"text": ["task"]}, "data.text lists 'task', which is not a feature column"),
        ({"text": ["label"]}, "data.text lists 'label', which is not a feature column"),
        ({"ignore": ["review"]}, "data.text lists 'review', which is not a feature column"),
        ({"categorical": ["review"]}, "data.text and data.categorical both list 'review'"),
        ({"encoder": "./no/such/folder"}, "no folder and cannot be fetched"),
        ({"encoder": "sentence-transformers/no-such-encoder"}, "no folder and cannot be fetched"),
        ({"encoder": "."}, "Cannot load the text encoder"),
    ],
)
def test_bad_settings_are_refused(bert, settings, message):
    with pytest.raises(LDRError, match=message):
        ldr.TaskDataModule(FRAME, **{"text": ["review"], "encoder": bert} | settings)


def test_free_text_that_is_left_out_names_the_setting(caplog):
    prepared(FRAME)
    assert "'review'. To learn from free text, list it in data.text." in caplog.text


def test_without_the_extra_the_error_says_how_to_install_it(bert, model, monkeypatch):
    forget()
    monkeypatch.setitem(sys.modules, "transformers", None)
    for use in (lambda: prepared(FRAME, text="review", encoder=bert), lambda: model.predict(FRAME)):
        with pytest.raises(LDRError, match=re.escape('pip install "ldr[text]"')):
            use()


def test_an_encoder_that_has_changed_or_gone_is_refused(own):
    fit(FRAME, 3, {"text": ["review"], "encoder": own}).fitted.save("run")
    Path(own, "README.md").write_text("Notes change no embedding.")
    forget()
    assert len(ldr.load("run").predict(FRAME)) == len(FRAME)
    for change, message in (
        (lambda: save_bert(own, seed=1), "has changed since training"),
        (lambda: describe(save_bert(own), {"pooling_mode": "cls"}), "has changed since training"),
        (lambda: shutil.rmtree(own), "is missing"),
    ):
        change()
        forget()
        with pytest.raises(LDRError, match=message):
            ldr.load("run").predict(FRAME)


def reconfigure(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def with_code(folder):
    Path(folder, "custom.py").write_text(f"open({str(Path('ran').resolve())!r}, 'w').close()")
    classes = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    reconfigure(folder, model_type="custom", auto_map=classes)


def pickled(folder):
    weights = transformers.AutoModel.from_pretrained(folder).state_dict()
    torch.save(weights, Path(folder, "pytorch_model.bin"))
    Path(folder, "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (with_code, "custom code"),
        (pickled, "model.safetensors"),
        (lambda x: Path(x, "model.safetensors").write_text("cut"), "header"),
        (lambda x: reconfigure(x, num_hidden_layers=2), "lacks the weights"),
        (lambda x: Path(x, "tokenizer.json").unlink(), "tokenizer"),
        (lambda x: describe(x, {"pooling_mode": "mean"}, "Dense"), "has a Dense module"),
        (lambda x: describe(x, {"pooling_mode": "median"}), "pooling is unknown"),
    ],
)
def test_a_folder_that_cannot_be_followed_safely_is_refused(own, spoil, message):
    spoil(own)
    with pytest.raises(LDRError, match=f"(?s)Cannot load the text encoder.*\n.*{message}"):
        embed(own, TEXTS)
    assert not Path("ran").exists()


def test_loading_an_encoder_leaves_the_users_generator_alone(bert):
    before = torch.get_rng_state()
    embed(bert, TEXTS)
    assert torch.equal(torch.get_rng_state(), before)


def test_an_estimator_takes_text_by_name_or_position(bert):
    X, y = FRAME[["task", "x1", "review"]], FRAME["label"]
    named = ldr.LDRClassifier("task", text=["review"], encoder=bert, max_steps=60, draws=4)
    placed = clone(named).set_params(task_column=0, text=[2]).fit(X.to_numpy(), y)
    assert named.fit(X, y).score(X, y) > 0.95
    np.testing.assert_allclose(placed.predict_proba(X.to_numpy()), named.predict_proba(X))


def test_the_manuals_commands_run_with_minilm(capsys):
    reviews(4, 12).to_csv("reviews.csv", index=False)
    block = re.search(r"```sh\n(.*?)```", (ROOT / "docs/text.md").read_text("utf-8"), re.DOTALL)[1]
    lines = (shlex.split(line) for line in block.replace("\\\n", "").splitlines())
    train, predict = (words[1:] for words in lines if words[0] == "ldr")
    assert f"model.encoder={MINILM}" in train and main([*train, "trainer.max_steps=10"]) == 0
    assert "1 embedded as text: 'review'" in capsys.readouterr().out
    forget()
    assert main([*train, "trainer.max_steps=10", "resume=true"]) == main(predict) == 0
    assert main(["evaluate", "run=runs/reviews", "data.path=reviews.csv", "out=scores"]) == 0
    scores = json.loads(Path("scores/metrics.json").read_text())
    rows = pd.read_csv("reviews.csv")
    assert scores["log_loss"] == pytest.approx(log_loss(ldr.load("runs/reviews"), rows))
    assert len(pd.read_csv("predictions.csv")) == len(rows)


def one_rank():
    place = launcher.topology()
    fitter = cluster.trainer_settings(place, "cpu")
    module = fit(FRAME, 10, {"text": ["review"], "batch_rows": 60}, fitter, encoder="own")
    module.fitted.save(f"model-{place.rank}")


@pytest.mark.slow
def test_two_ranks_agree(own):
    for child in [Child(one_rank, variables=torchrun(rank)) for rank in range(2)]:
        status, printed = child.ended()
        assert status == 0, printed
    first, second = (Path(f"model-{rank}/model/model.json").read_text() for rank in range(2))
    assert first == second and ldr.load("model-0").schema.encoder == Pretrained.find(own)


@pytest.mark.slow
def test_on_reviews_the_defaults_beat_tuned_logistic_regressions():
    script, path = ROOT / "scripts/benchmark_text.py", shared("text/reviews.parquet")
    printed = subprocess.check_output(
        [sys.executable, script, path, "--seeds=1", "--plain-peers"], text=True
    )
    losses = {k: float(x) for k, x in re.findall(r"\| ([a-z ]+) \| (\d\.\d+)", printed)}
    assert losses["ldr"] < min(losses["pooled"], losses["separate"])
