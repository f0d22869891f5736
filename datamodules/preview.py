"""What the first records of a source tell before any work starts: the size of the output, and a wrong gripper."""

from contextlib import suppress

from datamodules import images
from datamodules.episode import EncodedImages, Episode
from datamodules.recipes.table import built_in_recipes
from datamodules.sources.rlds import RecordFile, RldsReader
from datamodules.sources.tfrecord import DamagedRecord, read_records
from datamodules.storage import locate

JPEG_BYTES_PER_PIXEL = 0.33
"""Of real robot frames at the quality that shards use."""
TAR_BYTES_PER_FRAME = 768


def preview(reader: RldsReader, file: RecordFile, image_size: int) -> float:
    """Returns the bytes written for each byte read."""
    path, read, written = locate(file.location), 1, 0.0
    # A built-in recipe's gripper is held to the authors' by the tests. A user's is held to its range here.
    is_users = reader.recipe.action not in [recipe.action for recipe in built_in_recipes().values()]
    with suppress(DamagedRecord), path.fs.open(path.path, "rb") as stream:  # The worker reports any damage.
        for _, record in zip(range(50), read_records(stream), strict=False):
            if isinstance(record, DamagedRecord) or (read > 2**24 and written):
                break
            read += len(record)
            if isinstance(episode := reader.parse(record, file.name, held_out=False), Episode):
                if is_users:
                    reader.conventions.action.check_grippers(episode.actions, f"Recipe {reader.recipe.name}")
                with suppress(ValueError):
                    written += _stored_bytes(episode, reader, image_size)
    return written / read


def _stored_bytes(episode: Episode, reader: RldsReader, image_size: int) -> float:
    assert isinstance(episode.images, EncodedImages)
    total = 0.0
    for view, frames in episode.images.encoded.items():
        shape = episode.images.frame(view, 0).shape[:2]
        height, width = images.stored_shape(shape[0], shape[1], image_size, reader.conventions.resize)
        copied = (height, width) == shape and images.is_jpeg(frames[0])
        total += len(frames) * (
            TAR_BYTES_PER_FRAME + (len(frames[0]) if copied else JPEG_BYTES_PER_PIXEL * height * width)
        )
    return total
