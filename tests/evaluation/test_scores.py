import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import log_loss, roc_auc_score

from ldr.data.io.reader import read_table
from ldr.errors import LDRError
from ldr.evaluation.scores import evaluate
from tests.support import fit, fitted, table

FRAME = table()
TEST = FRAME[FRAME["split"] == "test"]


@pytest.fixture(scope="module")
def model():
    return fitted()


def test_scores_match_scikit_learn_and_skip_tasks_with_one_class(model):
    test = TEST.assign(label=TEST["label"].mask(TEST["task"] == "t0", 1))
    overall, by_task, _ = evaluate(model, read_table(test))
    test = test.assign(p=model.predict(test)["prediction"])
    mixed = {task: rows for task, rows in test.groupby("task") if rows["label"].nunique() == 2}
    aucs = {task: roc_auc_score(rows["label"], rows["p"]) for task, rows in mixed.items()}
    assert overall["log_loss"] == pytest.approx(log_loss(test["label"], test["p"]))
    assert by_task.set_index("task")["auc"].dropna().to_dict() == pytest.approx(aucs)
    assert overall["mean_task_auc"] == pytest.approx(np.mean(list(aucs.values())))
    assert overall["tasks_with_auc"] == len(aucs) < overall["tasks"]


def test_one_class_in_all_leaves_the_auc_undefined(model):
    overall, *_ = evaluate(model, read_table(TEST.assign(label=0)))
    assert overall["auc"] is overall["mean_task_auc"] is None and np.isfinite(overall["log_loss"])


def test_a_numeric_labels_log_loss_is_its_negative_log_density():
    frame = table(numeric=True)
    model, test = (
        fit(frame, 30, {"likelihood": "gaussian"}, hyperposterior="point").fitted,
        frame[frame["split"] == "test"],
    )
    result = model.predict(test)
    expected = -stats.norm.logpdf(test["label"], result["prediction"], result["std"]).mean()
    assert evaluate(model, read_table(frame)).overall["log_loss"] == pytest.approx(expected)


@pytest.mark.parametrize("split", ["train", "test"])
def test_training_rows_are_recognised_without_a_split_column(model, split):
    rows = FRAME[FRAME["split"] == split].drop(columns="split").sample(frac=1, random_state=0)
    assert evaluate(model, read_table(rows)).overall["in_sample"] == (split == "train")


def test_every_row_of_the_training_table_is_in_sample(model):
    overall, *_ = evaluate(model, read_table(FRAME), every_row=True)
    assert overall["in_sample"] and overall["rows"] == len(FRAME)


def test_a_split_without_test_rows_is_refused(model):
    with pytest.raises(LDRError, match="whose split is test"):
        evaluate(model, read_table(FRAME.assign(split="train")))
