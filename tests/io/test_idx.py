import gzip
import struct

import numpy as np
import pytest
from toys import idx_bytes

import jaxrobust as jrb

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 4, 3), np.uint8)
LABELS = np.uint8([3, 1, 4, 1, 5])
IMAGES = idx_bytes(PIXELS)


def write(folder, images=IMAGES, labels=LABELS, name="t10k-{}-idx{}-ubyte", pack=bytes):
    for kind, rank, content in ("images", 3, images), ("labels", 1, idx_bytes(labels)):
        path = folder / name.format(kind, rank)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pack(content))


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"name": "t10k-{}-idx{}-ubyte.gz", "pack": gzip.compress},
        {"name": "t10k-{}-idx{}-ubyte.gz"},
        {"name": "T10K-{}.idx{}-ubyte"},
        {"name": "MNIST/raw/t10k-{}-idx{}-ubyte"},
        {"name": "t10k-{0}-idx{1}-ubyte/t10k-{0}-idx{1}-ubyte"},
        {"name": "emnist-digits-test-{}-idx{}-ubyte"},
        {"images": idx_bytes(np.float32(PIXELS) / 255), "labels": np.int32(LABELS)},
    ],
)
def test_files_as_people_save_them(tmp_path, layout):
    write(tmp_path, **layout)
    write(tmp_path, b"Finder's notes", name="._t10k-{}-idx{}-ubyte")
    x, y = jrb.load_data(tmp_path)
    assert (x.dtype, y.dtype) == (np.float32, np.int32)
    np.testing.assert_array_equal(x, np.float32(PIXELS)[..., None] / 255)
    np.testing.assert_array_equal(y, LABELS)


def test_a_file_beside_its_archive_is_one_set_and_two_sets_are_ambiguous(tmp_path):
    write(tmp_path)
    write(tmp_path, name="t10k-{}-idx{}-ubyte.gz", pack=gzip.compress)
    assert len(jrb.load_data(tmp_path)[0]) == 5
    write(tmp_path, name="letters-test-{}-idx{}-ubyte")
    with pytest.raises(jrb.InputError, match="several files"):
        jrb.load_data(tmp_path)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"images": IMAGES[:-1]}, "header promises"),
        ({"images": IMAGES[:-1], "pack": gzip.compress}, "header promises"),
        (
            {"images": struct.pack(">4I", 0x803, *[2**32 - 1] * 3), "pack": gzip.compress},
            "promises",
        ),
        ({"images": IMAGES[:9]}, "inside its header"),
        ({"images": IMAGES + b"\0"}, "more data"),
        ({"images": b"<html>404</html>"}, "not an IDX file"),
        ({"pack": lambda content: gzip.compress(content)[:-12]}, "truncated or damaged"),
        ({"labels": LABELS[:4]}, "each of 5 examples"),
        ({"images": idx_bytes(np.float32(PIXELS))}, "scale is unknown"),
        ({"name": "train-{}-idx{}-ubyte"}, "no IDX file of test images"),
    ],
)
def test_bad_files_are_named(tmp_path, fault, cause):
    write(tmp_path, **fault)
    with pytest.raises(jrb.InputError, match=cause):
        jrb.load_data(tmp_path)


def test_size_limit():
    with pytest.raises(jrb.InputError, match="over max_bytes=1,000,000"):
        jrb.load_data("mnist-sample", max_bytes=10**6)


@pytest.mark.parametrize(
    ("split", "size", "start"),
    [("train", 10_000, [5, 0, 4, 1, 9]), ("test", 2000, [7, 2, 1, 0, 4])],
)
def test_the_sample(split, size, start):
    x, y = jrb.load_data("mnist-sample", split)
    assert (x.shape, x.min(), x.max(), y[:5].tolist()) == ((size, 28, 28, 1), 0, 1, start)


def test_the_sample_is_the_start_of_mnist(shared, digits):
    for whole, sample in zip(jrb.load_data(shared / "data" / "mnist"), digits, strict=True):
        assert len(whole) == 10_000
        np.testing.assert_array_equal(whole[:2000], sample)
