import numpy as np
import pytest
from PIL import Image

import jaxrobust as jrb

NAMES = ["tabby, tabby cat", "Great Dane", "crane", "crane", *(f"kind {n}" for n in range(4, 12))]
MODEL = jrb.as_model(lambda x: x.reshape(len(x), 12))


def folders(root, *names):
    for name in names:
        (root / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2), (9, 99, 199)).save(root / name / "photo.png")
    return root


def test_a_flat_folder_one_image_or_one_array_has_no_labels(tmp_path):
    folders(tmp_path, "flat", "splits/train", "splits/test")
    np.savez(tmp_path / "x.npz", x=np.ones((1, 2, 2, 3)))
    for source in "flat", "flat/photo.png", "splits", "x.npz":
        x, y = jrb.load_data(tmp_path / source)
        assert (x.shape, y) == ((1, 2, 2, 3), None)


@pytest.mark.parametrize(
    ("present", "names", "labels"),
    [
        (["great_dane", "tabby cat"], NAMES, [1, 0]),
        (["11", "3", "Tabby"], NAMES, [11, 3, 0]),
        (["07", "10"], None, [7, 10]),
        ([f"n{n:08}" for n in range(12)], NAMES, list(range(12))),
        # With every class there, the order is torchvision's, as it was in training.
        ([str(n) for n in range(12)], None, list(range(12))),
    ],
)
def test_folders_are_matched_by_name_or_number(tmp_path, present, names, labels):
    data = jrb.load_dataset(folders(tmp_path, *present), model=MODEL, class_names=names)
    assert data.y.tolist() == labels
    assert names is None or list(data.class_names) == names


@pytest.mark.parametrize(
    ("present", "names", "cause"),
    [
        (["crane"], NAMES, "'crane' may mean class 2 .* or 3"),
        (["tabby", "wolf"], NAMES, "none is 'wolf'; they are 'tabby, tabby cat'"),
        (["cat", "dog"], None, "none is 'cat'; they have no names.*--class-names"),
        ([*"ABCDEFGHIJ", "cats", "dogs"], NAMES, "none is 'A'"),
        (["12"], None, "none is '12'"),
        (["0"], NAMES[:3], "3 class names, and the model has 12"),
        ([*"abcdefghijk", "tabby"], NAMES, "none is 'a'"),
    ],
)
def test_folders_that_match_no_one_class_are_refused(tmp_path, present, names, cause):
    with pytest.raises(jrb.InputError, match=cause):
        jrb.load_dataset(folders(tmp_path, *present), model=MODEL, class_names=names)
