import numpy as np
import pytest
from skl2onnx import convert_sklearn, to_onnx
from skl2onnx.common.data_types import FloatTensorType
from sklearn import linear_model, preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

import jaxrobust as jrb

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("compile_quickly"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]

X, KINDS = load_iris(return_X_y=True)
LABELS = {"three": np.array(["c", "a", "b"])[KINDS], "two": np.where(KINDS == 2, 1, -1)}
PIPELINES = {
    "logistic": [preprocessing.StandardScaler(), linear_model.LogisticRegression()],
    "mlp": [preprocessing.MinMaxScaler(), MLPClassifier(8, random_state=0)],
    "ridge": [SimpleImputer(), preprocessing.MaxAbsScaler(), linear_model.RidgeClassifier()],
    "perceptron": [preprocessing.RobustScaler(), linear_model.Perceptron()],
    "hinge": [PCA(3), linear_model.SGDClassifier(random_state=0)],
    "log loss": [PCA(3), linear_model.SGDClassifier("log_loss", alpha=0.1, random_state=0)],
    "discriminant": [preprocessing.Normalizer(), LinearDiscriminantAnalysis()],
}


def exported(path, proto):
    path.write_bytes(proto.SerializeToString())
    return jrb.load_model(path)


def fitted(name, labels):
    return make_pipeline(*PIPELINES[name]).fit(X, LABELS[labels])


def converted(pipeline):
    return convert_sklearn(pipeline, initial_types=[("x", FloatTensorType([None, 4]))])


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_predicts_as_it_does_in_scikit_learn(tmp_path, name, labels):
    pipeline = fitted(name, labels)
    model = exported(tmp_path / "m.onnx", converted(pipeline))
    assert model.class_names == tuple(map(str, pipeline.classes_))
    predicted = pipeline.classes_[jrb.predict(model, X).argmax(axis=1)]
    np.testing.assert_array_equal(predicted, pipeline.predict(X))
    assert jrb.accuracy(model, X, predicted) == 1


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_linear_pipelines_audit_is_the_closed_form(tmp_path, dtype):
    pipeline = fitted("logistic", "two")
    model = exported(tmp_path / "m.onnx", to_onnx(pipeline, X[:1].astype(dtype)))
    slope = np.abs(pipeline[1].coef_ / pipeline[0].scale_).sum()
    robust = np.abs(pipeline.decision_function(X)) > 0.2 * slope
    audit = jrb.audit(model, X, None, jrb.Linf(0.2, None))
    assert 0 < robust.mean() < 1
    np.testing.assert_array_equal([audit.certified, audit.broken], [robust, ~robust])


def test_an_input_for_each_column_is_found_in_a_table_by_name(tmp_path):
    scalers = [("a", preprocessing.StandardScaler(), [0, 1]), ("b", "passthrough", [2, 3])]
    pipeline = make_pipeline(ColumnTransformer(scalers), linear_model.LogisticRegression())
    columns = [(f"size_{n}", FloatTensorType([None, 1])) for n in range(4)]
    proto = convert_sklearn(pipeline.fit(X, KINDS + 1), initial_types=columns)
    model, header = exported(tmp_path / "m.onnx", proto), "y,Size 3,Size 2,Size 1,Size 0"
    table = np.column_stack([KINDS + 1, X[:, ::-1]])
    np.savetxt(tmp_path / "t.csv", table, delimiter=",", header=header, comments="")
    x, y = jrb.load_data(tmp_path / "t.csv", model=model)
    assert jrb.accuracy(model, x, y) == pipeline.score(X, KINDS + 1)
    assert jrb.accuracy(model, x, KINDS + 1) == jrb.accuracy(model, x, y)
    with pytest.raises(jrb.InputError, match=r"may be the model's classes.*or positions"):
        jrb.accuracy(model, x[:100], KINDS[:100] + 1)


def test_a_tree_is_refused_by_name(tmp_path):
    with pytest.raises(jrb.InputError, match=r"TreeEnsemble.*model_mimic"):
        exported(tmp_path / "m.onnx", converted(DecisionTreeClassifier().fit(X, KINDS)))
