import io
import pickle

import numpy as np
import PIL.Image
import pytest

from rollmesh.config.schema import Images
from rollmesh.errors import EnvFault
from rollmesh.harness.images import prepare_image
from rollmesh.models.image_processor import decoded

PIXELS = np.random.RandomState(0).randint(0, 256, (30, 60, 3), dtype=np.uint8)


def saved(form, mode="RGB"):
    PIL.Image.fromarray(PIXELS).convert(mode).save(buffer := io.BytesIO(), form)
    return buffer.getvalue()


def test_every_form_of_a_picture_is_the_same_image(tmp_path):
    (tmp_path / "a.bmp").write_bytes(saved("BMP"))
    sources = [PIXELS, PIL.Image.fromarray(PIXELS), saved("PNG"), saved("PNG", "RGBA"), tmp_path / "a.bmp"]
    images = [prepare_image(source, Images()) for source in sources]
    assert len(set(images)) == 1
    assert all(np.array_equal(decoded(image), PIXELS) for image in images)
    assert prepare_image(PIXELS.reshape(60, 30, 3), Images()) != images[0]


@pytest.mark.parametrize(("max_side", "size"), [(20, (20, 10)), (60, (60, 30)), (100, (60, 30))])
def test_resizing_keeps_the_shape_and_never_enlarges(max_side, size):
    image = prepare_image(saved("PNG"), Images(max_side=max_side))
    assert image.size == decoded(image).size == size


def test_a_blanked_picture_shows_nothing():
    assert decoded(prepare_image(saved("PNG"), Images(blank=True))).getcolors() == [(1800, (128, 128, 128))]


@pytest.mark.parametrize("source", [b"not a picture", saved("PNG")[:200], "no/such/file.png", None, 7])
def test_an_unreadable_picture_is_a_fault(source):
    with pytest.raises(EnvFault, match="cannot be read"):
        prepare_image(source, Images())


def test_a_png_that_breaks_between_its_chunks_is_a_fault():
    PIL.Image.effect_noise((400, 400), 100).save(buffer := io.BytesIO(), "PNG")
    head, _, tail = buffer.getvalue().rpartition(b"IDAT")
    with pytest.raises(EnvFault, match="cannot be read: SyntaxError"):
        prepare_image(head + bytes(4) + tail, Images())


def test_a_process_holds_one_copy_of_an_image():
    first, second = (pickle.loads(pickle.dumps(prepare_image(PIXELS, Images()))) for _ in range(2))
    assert first is second
