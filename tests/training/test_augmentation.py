import colorsys

import numpy as np
import torch

from dtp.training.augmentation import Augmentation

NOTHING = {"crop_area": 1, "crop_aspect": 0, "brightness": 0, "contrast": 0, "saturation": 0, "hue": 0}


def images(seed=0):
    return torch.rand(2, 3, 3, 8, 8, generator=torch.Generator().manual_seed(seed))


def test_zero_strength_changes_nothing():
    torch.testing.assert_close(Augmentation(**NOTHING).apply(images(), torch.rand(2, 8)), images())


def test_hue_and_saturation_equal_a_round_trip_through_hsv():
    changed = Augmentation(**NOTHING | {"hue": 0.2, "saturation": 0.3}).apply(images(), torch.ones(2, 8))

    pixels = [colorsys.rgb_to_hsv(*pixel) for pixel in images().movedim(2, -1).reshape(-1, 3).tolist()]
    expected = [
        colorsys.hsv_to_rgb((hue + 0.2) % 1, min(1, 1.3 * saturation), value) for hue, saturation, value in pixels
    ]
    np.testing.assert_allclose(changed.movedim(2, -1).reshape(-1, 3), expected, atol=1e-4)


def test_the_smallest_crop_at_the_right_edge_is_that_part_of_the_frame():
    ramp = ((torch.arange(16) + 0.5) / 16).expand(1, 1, 3, 16, 16)

    cropped = Augmentation(**NOTHING | {"crop_area": 0.25}).apply(ramp, torch.ones(1, 8))

    torch.testing.assert_close(cropped[..., :-1], (0.5 + ramp / 2)[..., :-1])


def test_the_frames_of_a_clip_change_alike_and_clips_differently():
    same = images()[:1, :1].expand(2, 3, -1, -1, -1)

    changed = Augmentation().apply(same, torch.rand(2, 8, generator=torch.Generator().manual_seed(0)))

    torch.testing.assert_close(changed[:, 0], changed[:, 2])
    assert not torch.allclose(changed[0], changed[1], atol=0.01)
    assert 0 <= changed.min() <= changed.max() <= 1
