import json
import shutil
from pathlib import Path

import numpy as np
import own_models
import pytest
import sklearn.datasets
from PIL import Image

import jaxrobust as jrb
from jaxrobust.cli import main

pytestmark = pytest.mark.torch

pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


@pytest.fixture
def photos(tmp_path):
    """Two photographs that come with scikit-learn, and a tall grey copy of one."""
    folder = tmp_path / "photos"
    folder.mkdir()
    for path in Path(sklearn.datasets.__file__).parent.glob("images/*.jpg"):
        shutil.copy(path, folder)
    Image.open(folder / "china.jpg").convert("L").crop((0, 0, 201, 427)).save(folder / "grey.png")
    return folder


@pytest.fixture
def saved(tmp_path):
    return own_models.hub_model(tmp_path / "model")


def assert_matches_the_pipeline(name, photos):
    model = jrb.load_model(f"hf:{name}")
    data = jrb.load_dataset(photos, model=model)
    pipeline, count = (
        transformers.pipeline("image-classification", str(name)),
        len(model.class_names),
    )
    for file, logits in zip(data.file_names, jrb.predict(model, data.x), strict=True):
        ranked = pipeline(str(photos / file), top_k=count, function_to_apply="none")
        np.testing.assert_allclose(-np.sort(-logits), [one["score"] for one in ranked], atol=2e-4)
        assert model.class_names[logits.argmax()] == ranked[0]["label"]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_published_models_match_the_pipeline(name, photos):
    assert_matches_the_pipeline(name, photos)


def test_a_processor_that_turns_rgb_into_bgr(saved, photos):
    sizes = {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 12}}
    processor = {"image_processor_type": "MobileViTImageProcessor", **sizes}
    (saved / "preprocessor_config.json").write_text(json.dumps(processor))
    assert_matches_the_pipeline(saved, photos)


def test_the_command_matches_folders_to_the_models_names(saved, photos, tmp_path):
    (tmp_path / "data").mkdir()
    photos.rename(tmp_path / "data" / "Honeybee")
    options = f"--data {tmp_path}/data --eps 1/255 --effort quick --no-prove --no-report"
    assert main(f"audit hf:{saved} {options} --out {tmp_path}/audit".split()) == 0
    summary = json.loads((tmp_path / "audit/audit.json").read_text())
    model = jrb.load_model(f"hf:{saved}")
    x, y = jrb.load_data(tmp_path / "data", model=model)
    assert (x.shape, y.tolist()) == ((3, 16, 16, 3), [1, 1, 1])
    assert (summary["model"], summary["clean_accuracy"]) == (str(saved), jrb.accuracy(model, x, y))


def test_only_trained_safetensors_and_no_remote_code_are_loaded(saved):
    config = json.loads((saved / "config.json").read_text())
    (saved / "code.py").write_text(f"open({str(saved / 'ran')!r}, 'w')")

    def refused(cause, **changes):
        (saved / "config.json").write_text(json.dumps(config | changes))
        with pytest.raises(jrb.InputError, match=cause):
            jrb.load_model(f"hf:{saved}")

    own = {"AutoConfig": "code.Config", "AutoModelForImageClassification": "code.Net"}
    refused("never run", model_type="own", auto_map=own)
    refused("only plain safetensors", transformers_weights="other.bin")
    transformers.ResNetModel(transformers.ResNetConfig(**config)).save_pretrained(saved)
    refused("no weights for 'classifier", auto_map=own)
    (saved / "model.safetensors").rename(saved / "pytorch_model.bin")
    refused("pickles are never opened")
    (saved / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "pytorch_model.bin"}}'
    )
    refused("pickles are never opened")
    assert not (saved / "ran").exists()
