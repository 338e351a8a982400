import importlib.util
import io
import shutil
import socket
import unicodedata
import zipfile

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image
from toys import STORED

import jaxrobust as jrb

GREY = np.random.default_rng(0).integers(0, 256, (6, 8, 5), np.uint8)
COLOUR = np.random.default_rng(1).integers(0, 256, (6, 8, 5, 3), np.uint8)
Y = np.array([0, 0, 1, 1, 2, 2])


def assert_loads(source, pixels, split="test", **options):
    x, y = jrb.load_data(source, split, **options)
    np.testing.assert_array_equal(x, np.float32(pixels.reshape(len(pixels), 8, 5, -1)) / 255)
    np.testing.assert_array_equal(y, Y)
    assert (x.dtype, y.dtype) == (np.float32, np.int32)


@pytest.mark.parametrize(
    ("arrays", "pixels", "options"),
    [
        ({"x_train": GREY[:1], "y_train": Y[:1], "x_test": GREY, "y_test": Y}, GREY, {}),
        (
            {"val_images": GREY, "val_labels": Y, "test_images": COLOUR, "test_labels": Y[:, None]},
            COLOUR,
            {},
        ),
        ({"arr_0": GREY[:, None], "arr_1": np.eye(3)[Y]}, GREY, {}),
        ({"X": np.moveaxis(COLOUR, -1, 1), "y": np.array(["ant", "bee", "cat"])[Y]}, COLOUR, {}),
        ({"images": np.float32(COLOUR) / 255, "labels": np.float64(Y)}, COLOUR, {}),
        ({"x": np.asfortranarray(np.uint16(GREY) * 257), "y": Y}, GREY, {}),
        ({"x": np.float64(GREY), "y": Y}, GREY, {"scale": 255}),
        ({"x": np.uint16(GREY), "y": Y}, GREY, {"scale": 255}),
        ({"x": np.where(GREY > 127, 1, -3e-8), "y": Y}, GREY // 128 * 255, {}),
    ],
)
def test_npz_as_people_write_it(tmp_path, arrays, pixels, options):
    with (tmp_path / "data.NPZ").open("wb") as file:
        np.savez_compressed(file, **arrays)
    assert_loads(tmp_path / "data.NPZ", pixels, **options)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": np.array([{}], object), "y": Y}, "pickle"),
        ({"x": np.float32(GREY), "y": Y}, "scale is unknown"),
        ({"x": GREY // 128, "y": Y}, "uint8 values of at most 1, so their scale is unknown"),
        ({"x": np.uint16(GREY), "y": Y}, "uint16 values of at most 25.*give the value of white"),
        ({"x": np.zeros((6, 3, 8, 3)), "y": Y}, "where the channels are"),
        ({"x_train": GREY, "y_train": Y}, "holds x_train, y_train"),
        ({"x": GREY, "images": GREY, "y": Y}, "expected one pair"),
        ({"x": GREY, "y": np.ones((6, 3))}, "not one-hot"),
    ],
)
def test_bad_npz_is_named(tmp_path, arrays, cause):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(jrb.InputError, match=cause):
        jrb.load_data(tmp_path / "data.npz")


def test_a_huge_or_cut_npz_is_refused_from_its_header(tmp_path):
    header, path = io.BytesIO(), tmp_path / "data.npz"
    np.lib.format.write_array_header_1_0(
        header, {"descr": "u1", "fortran_order": False, "shape": (10**12, 9)}
    )
    with zipfile.ZipFile(path, "w") as archive:
        for name in "x.npy", "y.npy":
            archive.writestr(name, header.getvalue())
    with pytest.raises(jrb.InputError, match="over max_bytes"):
        jrb.load_data(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(jrb.InputError, match="truncated"):
        jrb.load_data(path)


CLASSES = "10", "2", "z é"


def write_images(folder, pixels, save=lambda image, path: image.save(path), suffix=".png"):
    for row, (image, label) in enumerate(zip(pixels, Y, strict=True)):
        parent = folder / unicodedata.normalize("NFD", CLASSES[label])
        parent.mkdir(parents=True, exist_ok=True)
        save(Image.fromarray(image), parent / f"image ñ {row}{suffix}")
    return folder


def turned(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def turned_after_its_pixels(image, path):
    turned(image, path)
    content = path.read_bytes()
    start = content.index(b"eXIf") - 4
    end = start + 12 + int.from_bytes(content[start : start + 4])
    path.write_bytes(content[:start] + content[end:-12] + content[start:end] + content[-12:])


def with_palette(image, path):
    colours, indices = np.unique(
        np.reshape(image.convert("RGB"), (-1, 3)), axis=0, return_inverse=True
    )
    indexed = Image.fromarray(np.uint8(indices).reshape(8, 5))
    indexed.putpalette(colours.tobytes())
    indexed.save(path)


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (GREY, {}),
        (COLOUR, {"suffix": ".PNG"}),
        (COLOUR, {"suffix": ".bmp"}),
        (COLOUR, {"save": turned}),
        (COLOUR, {"save": turned_after_its_pixels}),
        (COLOUR, {"save": turned, "suffix": ".tif"}),
        (GREY, {"save": with_palette}),
        (COLOUR, {"save": with_palette}),
        (COLOUR, {"save": lambda image, path: image.convert("RGBA").save(path)}),
        (GREY, {"save": lambda image, path: image.convert("LA").save(path)}),
        (GREY, {"save": lambda image, path: Image.fromarray(np.uint16(image) * 257).save(path)}),
        (
            GREY,
            {
                "save": lambda image, path: image.convert("RGB" if "3" in path.name else "L").save(
                    path
                )
            },
        ),
    ],
)
def test_images_as_people_save_them(tmp_path, pixels, options):
    folder = write_images(tmp_path / "Test", pixels, **options)
    for junk in (
        "2/Thumbs.db",
        "2/._a.png",
        ".DS_Store",
        ".ipynb_checkpoints/a.png",
        "__MACOSX/a.png",
    ):
        (folder / junk).parent.mkdir(exist_ok=True)
        (folder / junk).write_bytes(b"junk")
    assert_loads(tmp_path, pixels)
    dataset = jrb.load_dataset(folder)
    assert dataset.class_names == CLASSES
    assert dataset.file_names[5].startswith("z é/image ñ 5")


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("test/2/x.png", lambda path: path.write_bytes(b"<html>"), r"x\.png is damaged"),
        ("test/2/x.heic", lambda path: path.write_bytes(b"ftyp"), r"x\.heic is damaged, or is not"),
        ("test/2/x.png", Image.new("RGBA", (5, 8)).save, "transparent"),
        ("test/2/x.png", Image.new("L", (9, 9)).save, "9x9 pixels.*give a size"),
        ("test/x.png", Image.new("L", (5, 8)).save, "in no class folder"),
        ("train/3/x.png", Image.new("L", (5, 8)).save, "lacks the class 3"),
    ],
)
def test_bad_image_folders_are_named(tmp_path, name, write, cause):
    write_images(tmp_path / "test", GREY)
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    write(tmp_path / name)
    with pytest.raises(jrb.InputError, match=cause):
        jrb.load_data(tmp_path)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/Pets/TrainImages", "archive/Pets/TestImages"),
        ("trainset", "testset"),
    ],
)
def test_splits_as_people_name_and_wrap_them(tmp_path, train, test):
    write_images(tmp_path / train, COLOUR)
    write_images(tmp_path / test, GREY)
    assert_loads(tmp_path, COLOUR, "train")
    assert_loads(tmp_path, GREY)


def test_a_wrapper_is_descended_and_a_class_may_be_a_train(tmp_path):
    folder = write_images(tmp_path / "wrapper", GREY)
    assert_loads(tmp_path, GREY)
    write_images(folder / "zz freight train", GREY)
    assert jrb.load_dataset(tmp_path).class_names == (*CLASSES, "zz freight train")


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        (["a/cat", "a/dog", "b/cat", "b/dog"], "which level names the classes"),
        (["test_a/cat", "test_b/cat"], "give test_a or test_b"),
    ],
)
def test_folders_that_are_ambiguous_are_refused(tmp_path, folders, cause):
    for folder in folders:
        (tmp_path / folder).mkdir(parents=True)
        Image.fromarray(GREY[0]).save(tmp_path / folder / "a.png")
    with pytest.raises(jrb.InputError, match=cause):
        jrb.load_data(tmp_path)


def test_images_that_use_few_of_their_bits_ask_for_the_scale(tmp_path):
    write_images(tmp_path, np.uint16(GREY))
    with pytest.raises(jrb.InputError, match="scale is unknown"):
        jrb.load_data(tmp_path)
    assert_loads(tmp_path, GREY, scale=255)


@pytest.mark.parametrize(
    ("shape", "scaled", "corner"),
    [
        ((375, 500), (42, 32), (5, 0)),
        ((333, 251), (32, 42), (0, 5)),
        ((100, 123), (39, 32), (4, 0)),
    ],
)
def test_size_is_resize_and_centre_crop(tmp_path, shape, scaled, corner):
    """torchvision scales the shorter side to 32, rounds the other down, and crops whole pixels."""
    blocks = np.random.default_rng(0).integers(0, 256, (20, 20, 3), np.uint8)
    photograph = Image.fromarray(blocks).resize(shape[::-1], Image.Resampling.NEAREST)
    (tmp_path / "a").mkdir()
    photograph.save(tmp_path / "a" / "b.png")
    expected = photograph.resize(scaled, Image.Resampling.BILINEAR).crop(
        (*corner, *np.add(corner, 32).tolist())
    )
    np.testing.assert_allclose(jrb.load_data(tmp_path, size=32)[0][0] * 255, expected, atol=1.01)


def test_size_and_the_limit_for_images(tmp_path):
    write_images(tmp_path, GREY)
    Image.new("RGB", (50, 30), (255, 0, 51)).save(tmp_path / "2" / "z.png")
    x, _ = jrb.load_data(tmp_path, size=(8, 5))
    np.testing.assert_allclose(x[4], np.broadcast_to([1, 0, 0.2], (8, 5, 3)), atol=1e-6)
    np.testing.assert_array_equal(x[0, ..., 2], np.float32(GREY[0]) / 255)
    with pytest.raises(jrb.InputError, match="over max_bytes"):
        jrb.load_data(tmp_path, size=100_000)


class JaxrobustDigits(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    SHAPE = 28, 28, 1

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=self.SHAPE),
            "label": tfds.features.ClassLabel(num_classes=10),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
        )

    def _split_generators(self, _):
        return {"test": self._generate_examples()}

    def _generate_examples(self):
        for row, (image, label) in enumerate(
            zip(*(a[:40] for a in jrb.load_data("mnist-sample")), strict=True)
        ):
            png = io.BytesIO()  # TFDS would need TensorFlow to encode an array.
            Image.fromarray(np.uint8(np.rint(image[..., 0] * 255))).save(png, "PNG")
            yield row, {"image": png.getvalue(), "label": int(label)}


class JaxrobustAnySize(JaxrobustDigits):
    SHAPE = None, None, 1


@pytest.fixture
def offline(tmp_path, monkeypatch):
    def refuse(*arguments, **_):
        pytest.fail(f"tried the network: {arguments}")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))


def labelled(x, y):
    return sorted((label, image.tobytes()) for image, label in zip(x, y, strict=True))


def test_a_prepared_tfds_data_set(offline, digits, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        builder = JaxrobustDigits(file_format="array_record")
        builder.download_and_prepare()
    whole = jrb.load_dataset("jaxrobust_digits")
    assert labelled(whole.x, whole.y) == labelled(digits[0][:40], digits[1][:40])
    assert whole.class_names == tuple("0123456789")
    np.testing.assert_array_equal(
        jrb.load_data("tfds:jaxrobust_digits", "test[25%:40%]")[0], whole.x[10:16]
    )
    np.testing.assert_array_equal(jrb.load_data(builder.data_dir)[0], whole.x)
    with pytest.raises(jrb.InputError, match="no split train; it has test"):
        jrb.load_data("jaxrobust_digits", "train")
    with pytest.raises(jrb.InputError, match="over max_bytes"):
        jrb.load_data("jaxrobust_digits", max_bytes=1000)


def test_tfds_images_of_any_size_need_a_size(offline, digits, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        JaxrobustAnySize(file_format="array_record").download_and_prepare()
    with pytest.raises(jrb.InputError, match="need a size"):
        jrb.load_data("jaxrobust_any_size")
    x, y = jrb.load_data("jaxrobust_any_size", size=(28, 20))
    assert labelled(x, y) == labelled(digits[0][:40, :, 4:24], digits[1][:40])


def test_any_damaged_byte_of_a_tfrecord_is_noticed(offline, tmp_path):
    folder = shutil.copytree(STORED / "tfds", tmp_path / "copy")
    shard = next(folder.glob("*00000-of*"))
    content = shard.read_bytes()
    for place in 0, 9, content.index(b"label") + 11, len(content) - 1:
        shard.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        with pytest.raises(jrb.InputError, match="checksum"):
            jrb.load_data(folder)


def test_a_tfds_data_set_in_the_default_format(offline, digits):
    """The folder holds the first six MNIST test images, as TFDS wrote them with TensorFlow."""
    folder = STORED / "tfds"
    x, y = jrb.load_data(folder)
    assert labelled(x, y) == labelled(digits[0][:6], digits[1][:6])
    np.testing.assert_array_equal(jrb.load_data(folder, "test[1:5]")[0], x[1:5])


def assert_streams_as_it_loads(source, split, **options):
    loaded = jrb.load_dataset(source, split, **options)
    stream = jrb.open_data(source, split, **options)
    inputs, labels = zip(*[stream[row] for row in reversed(range(len(stream)))][::-1], strict=True)
    np.testing.assert_array_equal(inputs, loaded.x, strict=True)
    assert (list(labels), stream.class_names) == (loaded.y.tolist(), loaded.class_names)


def test_tfds_streams_as_it_loads(offline, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        JaxrobustDigits(file_format="array_record").download_and_prepare()
    assert_streams_as_it_loads("jaxrobust_digits", "test[3:]", size=14)
    assert_streams_as_it_loads(STORED / "tfds", "test[1:5]")


def test_a_folder_streams_as_it_loads(tmp_path):
    for row, pixels in enumerate([*COLOUR[:5], GREY[0]]):
        (tmp_path / str(Y[row])).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / str(Y[row]) / f"{row}.png")
    assert_streams_as_it_loads(tmp_path, "train")
    assert_streams_as_it_loads(tmp_path, "train", size=4)
    rest = jrb.open_data(tmp_path).without(np.array([0, 2, 3]))
    np.testing.assert_array_equal([x for x, _ in rest], jrb.load_data(tmp_path)[0][[1, 4, 5]])
    with pytest.raises(jrb.InputError, match="cannot be streamed"):
        jrb.open_data("mnist-sample")


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is not None, reason="would download")
def test_tfds_errors_name_the_fix(offline):
    with pytest.raises(jrb.InputError, match=r"\[tensorflow\]"):
        jrb.load_data("mnist")
    with pytest.raises(jrb.InputError, match="does not exist"):
        jrb.load_data("no_such_data")
