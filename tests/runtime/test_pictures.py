"""Images as people save them, and their tiles beside those of transformers' processor."""

import base64

import numpy as np
import pytest
import transformers
from PIL import Image, ImageFile

from modelkiln.runtime.chat import picture
from modelkiln.runtime.chat.messages import ConversationError
from modelkiln.runtime.chat.picture import Picture
from modelkiln.source import open_source
from modelkiln.source.image_processor import read_image_processor
from modelkiln.source.vocabulary import read_vocabulary
from support.models import edit_json
from support.vision import as_url, speckled, write_seeing

UPRIGHT = speckled(5, 4).resize((80, 64), Image.Resampling.BICUBIC)


def pixels(url):
    return np.asarray(Picture(url).decoded(), int)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(("orientation", "turn"), [(3, 180), (6, 90), (8, 270)])
def test_an_image_is_turned_as_its_exif_says(kind, orientation, turn):
    exif = Image.Exif()
    exif[0x0112] = orientation
    url = as_url(UPRIGHT.rotate(turn, expand=True), kind, exif=exif, quality=100)
    assert np.abs(pixels(url) - np.asarray(UPRIGHT)).mean() < 3


def test_grey_cmyk_and_transparent_images_look_as_they_do_on_a_white_page():
    grey = UPRIGHT.convert("L")
    deep = Image.fromarray(np.asarray(grey, np.uint16) * 257)
    assert (pixels(as_url(grey)) == np.asarray(grey)[..., None]).all()
    assert (pixels(as_url(deep)) == pixels(as_url(grey))).all()
    assert (
        np.abs(
            pixels(as_url(UPRIGHT.convert("CMYK"), "JPEG", quality=100)) - np.asarray(UPRIGHT)
        ).mean()
        < 3
    )
    for clear in (Image.new("RGBA", (2, 2)), Image.new("LA", (2, 2))):
        assert (pixels(as_url(clear)) == 255).all()
    assert (pixels(as_url(Image.new("P", (2, 2)), transparency=0)) == 255).all()


def test_base64_may_be_wrapped_unpadded_or_safe_for_urls():
    head, _, data = as_url(UPRIGHT).partition(",")
    file = base64.b64decode(data)
    for other in (
        base64.encodebytes(file).decode(),
        base64.urlsafe_b64encode(file).decode().rstrip("="),
    ):
        assert Picture(f"{head},{other}").digest == Picture(as_url(UPRIGHT)).digest


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("file:///photo.png", "opens no path"),
        ("photo.png", "must be a data URL"),
        ("data:image/png;base64,é", "not base64"),
        (as_url(UPRIGHT, "GIF"), "no PNG, JPEG or WebP"),
        (as_url(UPRIGHT, "JPEG")[:1502], "cut short"),
        (as_url(UPRIGHT)[:902], "cut short"),
    ],
    ids=range(6),
)
def test_what_is_no_image_is_refused(url, cause):
    with pytest.raises(ConversationError, match=cause):
        Picture(url)


def test_an_image_past_a_limit_is_refused_before_it_is_decoded(monkeypatch):
    large, small = as_url(Image.new("1", (8001, 8000))), {"url": as_url(UPRIGHT)}
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("It was decoded."))
    with pytest.raises(ConversationError, match="over 64 million pixels"):
        Picture(large)
    with pytest.raises(ConversationError, match="have 9 images, and 8 are allowed"):
        picture.pictures_of([small] * 9)
    with pytest.raises(ConversationError, match="file is over 20"):
        Picture(small["url"].rstrip("=") + "A" * 27_000_000)


@pytest.mark.parametrize(
    "settings",
    [{}, {"do_resize": False}, {"do_image_splitting": False}, {"size": {"longest_edge": 171}}],
)
def test_an_image_of_any_shape_gets_the_tiles_of_smolvlms_processor(tmp_path, settings):
    edit_json(write_seeing(tmp_path, "idefics3") / "preprocessor_config.json", **settings)
    source, draw = open_source(str(tmp_path)), np.random.default_rng(0)
    ours = read_image_processor(source, read_vocabulary(source, 512), 60, 4)
    theirs = transformers.Idefics3ImageProcessorPil.from_pretrained(tmp_path)
    for size in [(60, 60), (5, 400), (400, 5), (61, 120), *draw.integers(4, 250, (25, 2)).tolist()]:
        image = speckled(*size)
        tiles = np.array([ours.normalized(tile) for tile in ours.cut(Picture(as_url(image)))])
        expected = np.asarray(theirs([[image]])["pixel_values"][0]).transpose(0, 2, 3, 1)
        np.testing.assert_allclose(tiles, expected, atol=1e-5)
