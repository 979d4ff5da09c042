"""Each format of labelled images gives back the pixels and labels that were written."""

import gzip
import hashlib
import io
import json
import pickle
import struct
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

from mlxcluster.data import SourceSettings
from mlxcluster.data import images as images_module
from mlxcluster.data.images import holds_images, image_files, load_images
from mlxcluster.data.pixels import jitter
from mlxcluster.errors import InputError
from tests.support.images import idx_bytes, stripes, write_idx

GREY, DIGITS = stripes(60)
COLOUR = np.random.RandomState(0).randint(0, 256, (6, 32, 32, 3)).astype("uint8")
PLANES = COLOUR.transpose(0, 3, 1, 2).reshape(6, -1)
NAMES, NUMBERS = ["ship", "cat", "dog"], [2, 0, 1, 1, 0, 2]


def load(data, side=None, **settings):
    return load_images(SourceSettings(data=data, **settings), side=side)


def everything(images):
    return images.pixels(range(len(images)))


def assert_holds(images, pixels, labels):
    np.testing.assert_array_equal(everything(images).reshape(pixels.shape), pixels)
    assert images.labels.tolist() == list(labels)


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return str(root)


def encoded(pixels, kind="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("names", "pack"),
    [
        (["{}-{}-ubyte.gz"], gzip.compress),
        (["{}-{}-ubyte.gz"], bytes),  # Unpacked by a browser.
        (["MNIST/raw/{}-{}-ubyte", "MNIST/raw/{}-{}-ubyte.gz"], bytes),
        (["{0}-{1}-ubyte/{0}-{1}-ubyte", "{0}-{1}.ubyte"], bytes),
    ],
)
def test_idx(tmp_path, names, pack):
    files = {
        name.format(prefix, kind): pack(idx_bytes(array[rows]))
        for name in names
        for prefix, rows in (("train", slice(50)), ("t10k", slice(50, 60)))
        for kind, array in (("images-idx3", GREY), ("labels-idx1", DIGITS))
    }
    data = load(write(tmp_path, files))
    assert data.classes == ["0", "1", "2"]
    assert_holds(data.train, GREY[:50], DIGITS[:50])
    assert_holds(data.held_out, GREY[50:], DIGITS[50:])
    assert len(image_files(SourceSettings(data=str(tmp_path)))) == 4


def test_a_lone_split_is_divided_by_the_documented_hash(tmp_path):
    data = load(str(write_idx(tmp_path, "t10k", GREY, DIGITS)))
    held = np.array([int(hashlib.sha256(x.tobytes()).hexdigest()[:16], 16) % 10 == 9 for x in GREY])
    assert held.any()
    assert_holds(data.train, GREY[~held], DIGITS[~held])
    assert_holds(data.held_out, GREY[held], DIGITS[held])


def python_2_batch(planes, labels):
    """Laid out as the published files are: protocol 2, with Python 2's byte strings."""

    def text(content):
        return b"T" + struct.pack("<i", len(content)) + content

    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\x01b\x87R"
        + b"(K\x01M%bM\0\x0c\x86" % struct.pack("<H", len(planes))
        + b"cnumpy\ndtype\nU\x02u1K\0K\x01\x87R"
        + b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
        + b"\x89%btb" % text(planes.tobytes())
    )
    numbers = b"]q\x05(%be" % b"".join(b"K%c" % label for label in labels)
    return b"\x80\x02}q\x01(%bq\x04%b%b%bu." % (text(b"labels"), numbers, text(b"data"), array)


def cifar_files(version):
    halves = {"train": slice(4), "test": slice(4, 6)}
    labelled = np.concatenate([np.uint8(NUMBERS)[:, None], PLANES], 1)
    if version == "10 binary":
        batches = {"data_batch_1": slice(2), "data_batch_2": slice(2, 4), "test_batch": slice(4, 6)}
        files = {f"{name}.bin": labelled[rows].tobytes() for name, rows in batches.items()}
        return files | {"batches.meta.txt": "\r\n".join([*NAMES, "", ""]).encode()}
    if version == "100 binary":
        coarse = np.concatenate([np.full((6, 1), 9, "uint8"), labelled], 1)
        files = {f"{name}.bin": coarse[rows].tobytes() for name, rows in halves.items()}
        return files | {"fine_label_names.txt": "\n".join(NAMES).encode()}
    if version == "10 python":
        return {
            "data_batch_1": python_2_batch(PLANES[:4], NUMBERS[:4]),
            "test_batch": python_2_batch(PLANES[4:], NUMBERS[4:]),
            "batches.meta": pickle.dumps({"label_names": NAMES, "num_vis": 3072}, 2),
        }
    files = {
        name: {b"coarse_labels": [9], b"fine_labels": NUMBERS[rows], b"data": PLANES[rows].copy()}
        for name, rows in halves.items()
    }
    files["meta"] = {"fine_label_names": NAMES, "coarse_label_names": ["thing"]}
    return {name: pickle.dumps(content, 4) for name, content in files.items()}


@pytest.mark.parametrize("version", ["10 binary", "100 binary", "10 python", "100 python"])
def test_cifar(tmp_path, version):
    write(tmp_path / "cifar-batches", cifar_files(version))
    data = load(str(tmp_path))
    assert data.classes == NAMES
    assert_holds(data.train, COLOUR[:4], NUMBERS[:4])
    assert_holds(data.held_out, COLOUR[4:], NUMBERS[4:])


@pytest.mark.filterwarnings("ignore:numpy.core is deprecated")
def test_the_python_2_batch_above_is_what_pickle_reads():
    batch = pickle.loads(python_2_batch(PLANES, NUMBERS), encoding="latin-1")
    assert batch["labels"] == NUMBERS
    np.testing.assert_array_equal(batch["data"], PLANES)


def test_cifar_is_never_unpickled(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    batch = {"labels": NUMBERS, "data": PLANES.copy(), "extra": Touch()}
    data = load(write(tmp_path, {"data_batch_1": pickle.dumps(batch, 4)}))
    assert len(data.train) + len(data.held_out) == 6
    assert not (tmp_path / "touched").exists()


def pets(prefix=""):
    paths = ["train/cat/a.png", "train/cat/more/b.PNG", "train/dog/c.png", "val/Dog/d.png"]
    return {prefix + path: encoded(pixels) for path, pixels in zip(paths, COLOUR, strict=False)}


def test_folders_as_an_archive_from_a_mac_unpacks(tmp_path):
    litter = ["__MACOSX/train/cat/._a.png", "pets/train/cat/._a.png", "pets/train/cat/Thumbs.db"]
    files = pets("pets/") | dict.fromkeys(litter, b"x") | {"cover.png": encoded(COLOUR[5])}
    data = load(write(tmp_path, files))
    assert data.classes == ["cat", "dog"]
    assert_holds(data.train, COLOUR[:3], [0, 0, 1])
    assert_holds(data.held_out, COLOUR[3:4], [1])


def test_a_folder_beside_the_splits_is_neither_a_class_nor_merged(tmp_path):
    folder = write(tmp_path / "a", pets() | {"extra/cat/e.png": encoded(COLOUR[4])})
    with pytest.raises(InputError, match="no clear split: extra"):
        load(folder)
    assert len(load(folder, train_split="train+extra").train) == 4
    folder = write(tmp_path / "b", pets() | {"train_old/cat/e.png": encoded(COLOUR[4])})
    with pytest.raises(InputError, match="ambiguous: train, train_old"):
        load(folder)
    assert_holds(load(folder, train_split="train").train, COLOUR[:3], [0, 0, 1])


def test_a_class_may_be_called_train_and_numbers_keep_their_order(tmp_path):
    for names in (["car", "train"], ["2", "10"]):
        files = {f"{name}/{i}.png": encoded(GREY[i]) for name in names for i in range(3)}
        assert load(write(tmp_path / names[0], files)).classes == names


def test_a_picture_reads_as_a_viewer_shows_it(tmp_path):
    upright = np.zeros((8, 8, 3), "uint8")
    upright[:4] = 255
    turned = Image.Exif()
    turned[0x0112] = 6  # As a phone that was held upright saves it.
    clear = np.dstack([0 * upright, 255 - upright[..., 0]])
    kinds = {
        "turned.png": encoded(np.rot90(upright), exif=turned),
        "clear.png": encoded(clear),
        "deep.png": encoded(upright[..., 0].astype("uint16") * 257),
        "palette.gif": encoded(upright, "GIF"),
        "print.tiff": encoded(Image.fromarray(upright).convert("CMYK"), "TIFF"),
        "misnamed.jpg": encoded(upright, "BMP"),
        "wide.png": encoded(np.pad(upright, ((0, 0), (3, 3), (0, 0)), constant_values=99)),
    }
    files = {f"train/{label}/{name}": x for label in "ab" for name, x in kinds.items()}
    files["test/a/one.png"] = encoded(upright)
    found = everything(load(write(tmp_path, files)).train)
    np.testing.assert_array_equal(found, np.broadcast_to(upright, (14, 8, 8, 3)))


def test_images_that_do_not_fit_in_memory_are_decoded_when_asked_for(tmp_path, monkeypatch):
    kept = load(write(tmp_path, pets()), side=16)
    monkeypatch.setattr(images_module, "MAX_FILE_BYTES", 100)
    lazy = load(str(tmp_path), side=16)
    assert not isinstance(lazy.train.pictures, np.ndarray)
    np.testing.assert_array_equal(lazy.train.pixels([2, 0]), kept.train.pixels([2, 0]))
    assert lazy.train.shape == (16, 16, 3)


def parquet(labels, column="label"):
    rows = [
        {"img": {"bytes": encoded(pixels), "path": None}, column: label}
        for pixels, label in zip(COLOUR, labels, strict=False)
    ]
    about = {"info": {"features": {column: {"names": NAMES}}}}
    table = pyarrow.Table.from_pylist(rows, metadata={"huggingface": json.dumps(about)})
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    return file.getvalue()


def test_parquet_as_the_hub_lays_it_out(tmp_path):
    splits = {"train": NUMBERS, "validation": NUMBERS[:2], "test": [-1]}
    files = {f"plain_text/{k}-00000-of-00001.parquet": parquet(x) for k, x in splits.items()}
    data = load(write(tmp_path, files))
    assert data.classes == NAMES
    assert_holds(data.train, COLOUR, NUMBERS)
    assert_holds(data.held_out, COLOUR[:2], NUMBERS[:2])
    assert holds_images(str(tmp_path))


def test_a_saved_data_set_of_images(tmp_path):
    import datasets

    features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=NAMES))
    cells = {"img": [{"bytes": encoded(x), "path": None} for x in COLOUR], "label": NUMBERS}
    split = datasets.Dataset.from_dict(cells, features)
    datasets.DatasetDict(train=split, check=split.select([0, 1])).save_to_disk(tmp_path)
    data = load(str(tmp_path), validation_split="check")
    assert data.classes == NAMES
    assert_holds(data.train, COLOUR, NUMBERS)
    assert_holds(data.held_out, COLOUR[:2], NUMBERS[:2])
    assert holds_images(str(tmp_path))


IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
PAIR = {IMAGES: idx_bytes(GREY), LABELS: idx_bytes(DIGITS)}
BAD = [
    ({IMAGES: PAIR[IMAGES]}, f"{IMAGES} has no file of labels"),
    (PAIR | {IMAGES: PAIR[IMAGES][:-1]}, f"{IMAGES} is damaged: its size is not"),
    (PAIR | {IMAGES: gzip.compress(PAIR[IMAGES])[:99]}, f"{IMAGES} is damaged"),
    (PAIR | {IMAGES: b"<html>Forbidden"}, f"{IMAGES} is damaged: it does not start"),
    (PAIR | {IMAGES: b"\0\0\x08\x03" + b"\x7f" * 12}, "over 2 GiB"),
    (PAIR | {LABELS: idx_bytes(DIGITS[:9])}, "60 images for 9 labels"),
    (PAIR | {LABELS: idx_bytes(0 * DIGITS)}, "only the class 0"),
    ({"data_batch_1.bin": b"abc"}, "data_batch_1.bin is damaged"),
    ({"data_batch_1": python_2_batch(PLANES, NUMBERS)[:999]}, "data_batch_1 is damaged"),
    (cifar_files("10 binary") | {"batches.meta.txt": b"a b"}, "a label that has no name"),
    (pets() | {"train/dog/e.jpg": b""}, "e.jpg is no image"),
    (pets() | {"train/dog/e.png": encoded(COLOUR[0])[:999]}, "Cannot read .*e.png"),
    (pets() | {"val/cow/e.png": encoded(COLOUR[0])}, "the class cow, but has none to train on"),
    ({"a.png": encoded(GREY[0]), "b.png": encoded(GREY[1])}, "have no labels"),
    ({"train.parquet": parquet(NUMBERS, "kind")}, r"no label column \(found: img, kind\)"),
    ({"cifar-10-python.tar.gz": b"x"}, "Unpack any archive"),
]


@pytest.mark.parametrize(("files", "cause"), BAD, ids=[cause for _, cause in BAD])
def test_bad_files_are_named_with_the_cause(tmp_path, files, cause):
    with pytest.raises(InputError, match=cause):
        load(write(tmp_path, files))


def test_jitter_moves_by_a_tenth_and_mirrors():
    up_and_mirrored, still = jitter(COLOUR[:2], np.array([[0.99, 0.5, 0], [0.5] * 3]), flip=True)
    np.testing.assert_array_equal(up_and_mirrored[:-3], COLOUR[0, 3:, ::-1])
    np.testing.assert_array_equal(still, COLOUR[1])
