"""What all matplotlib figures share."""

from layerscope._render.figures import shorten


def test_a_long_path_keeps_its_number_and_its_end():
    path = "language_model.decoder.layers.12.post_attention_feed_forward.down_proj.weight"
    assert shorten(path, 100) == path
    assert shorten(path, 40) == "language_model…12…down_proj.weight"
    assert shorten(path, 25) == "…12…down_proj.weight"
    assert shorten("a" * 20 + "b" * 20, 10) == "aaaa…bbbbb"
