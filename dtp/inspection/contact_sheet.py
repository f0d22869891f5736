"""A picture of each dataset's frames as the policy gets them, for spotting wrong colours, cameras and stretching."""

import io
import textwrap

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from datamodules.errors import InputError
from datamodules.images import decode, make_square
from datamodules.mixture import Mixture
from datamodules.storage import Location, locate, write_unclaimed

COLUMNS = 8
SIZE = 144
_TITLE, _CAPTION, _GAP = 22, 32, 4


def write_contact_sheet(mixture: Mixture, out: Location) -> None:
    path = locate(out)
    if path.suffix.lower() != ".png":
        raise InputError(f"The contact sheet's name must end in .png, got {out}.")
    stream = io.BytesIO()
    contact_sheet(mixture).save(stream, "PNG")
    write_unclaimed(path, stream.getvalue())


def contact_sheet(mixture: Mixture) -> Image.Image:
    """One row for each stored view, with the middle frame of episodes from all through the dataset."""
    views = sum(len(shards.conventions.all_views) for shards in mixture.datasets.values())
    height = views * (SIZE + _GAP) + len(mixture.datasets) * (_TITLE + _CAPTION)
    sheet = Image.new("RGB", (COLUMNS * (SIZE + _GAP) + _GAP, height), "white")
    draw, top = ImageDraw.Draw(sheet), 0
    for name, shards in mixture.datasets.items():
        conventions, segments = shards.conventions, shards.catalogue.segments
        draw.text((_GAP, top + 2), name, "black", ImageFont.load_default(15))
        bottom = top + _TITLE + len(conventions.all_views) * (SIZE + _GAP)
        for column, segment in enumerate(segments[np.unique(np.linspace(0, len(segments) - 1, COLUMNS).astype(int))]):
            left, shard = _GAP + column * (SIZE + _GAP), int(segment["shard"])
            row = int(segment["first_row"] + (segment["start"] + segment["stop"]) // 2)
            rows = shards.read_rows(shard, row, row + 1)
            for view, label in enumerate(conventions.all_views):
                corner = left, top + _TITLE + view * (SIZE + _GAP)
                if not rows["size"][0, view]:
                    draw.text(corner, f"no {label}", "grey", ImageFont.load_default(11))
                    continue
                frame = torch.from_numpy(decode(shards.read_frames(shard, rows, view)[0]))
                square = make_square(frame[None], SIZE, conventions.resize)[0].numpy()
                sheet.paste(Image.fromarray(square), corner)
                if column == 0:
                    draw.text(corner, label, "white", ImageFont.load_default(11), stroke_width=1, stroke_fill="black")
            caption = textwrap.fill(
                shards.catalogue.instruction(segment["instruction"]), 26, max_lines=2, placeholder="..."
            )
            draw.text((left, bottom - 2), caption, "black", ImageFont.load_default(11), spacing=1)
        top = bottom + _CAPTION
    return sheet
