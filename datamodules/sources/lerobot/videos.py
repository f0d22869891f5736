"""The frames of a video that belong to an episode's rows, decoded in one pass and shrunk as they come."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from jaxtyping import Float
from upath import UPath

from datamodules.conventions import Resize
from datamodules.images import Frame, stored_shape
from datamodules.sources.lerobot.files import Unusable, open_file
from datamodules.sources.lerobot.metadata import Span

# FFmpeg's bilinear filter is antialiased like `images.rescale`. Without the two flags it darkens by a level or two.
SCALING = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
SEEK_BEYOND_SECONDS = 1.0


class Video:
    """An open file. It keeps its place, so episodes that follow one another in it need no seeking."""

    def __init__(self, folder: UPath, file: str) -> None:
        self.file = file
        with ExitStack() as stack, self._decoding():
            source = stack.enter_context(open_file(folder, file))
            # Left to guess the format, FFmpeg would also follow a playlist to other files.
            self._container = stack.enter_context(av.open(source, "r", format="mp4"))
            streams = [each for each in self._container.streams.video if each.codec_context and each.guessed_rate]
            if not streams:
                raise Unusable("damaged video", f"{file} holds no video that FFmpeg can decode")
            self._stream = streams[0]
            self._stream.codec_context.thread_count = 1  # The workers fill the cores.
            self._stream.codec_context.options = {"err_detect": "explode"}  # Otherwise damage is painted over.
            self.close = stack.pop_all().close
        self._period = 1 / float(self._stream.guessed_rate or 1)
        self._decoded = self._container.decode(self._stream)
        self._frame: av.VideoFrame | None = None
        self._time = 0.0  # That frame's.
        self._scaler, self._converter = VideoReformatter(), VideoReformatter()

    def frames(self, span: Span, timestamps: Float[np.ndarray, " step"], size: int, resize: Resize) -> Iterator[Frame]:
        """One for each row. If rows and frames are equally many they pair off, whatever the recorder's clock said."""
        count = self._stream.frames if span.end is None else round((span.end - span.start) / self._period)
        in_order, half = count == len(timestamps), self._period / 2
        end = np.inf if span.end is None else span.end - half
        shape = None
        with self._decoding():
            self._go_to(span.start + (0 if in_order else timestamps[0]))
            for row, timestamp in enumerate(timestamps):
                if not in_order:
                    wanted = span.start + timestamp
                elif row and self._frame is not None:
                    wanted = self._time + half * 1.001
                else:
                    wanted = span.start
                frame = self._first_from(wanted - half)
                if frame is None or self._time >= end:
                    raise Unusable(
                        "short video",
                        f"its video is shorter than its table: {self.file} has frames for {row} of "
                        f"{len(timestamps)} rows",
                    )
                # A whole file that pairs off may start late, or vary its rate.
                if self._time > wanted + half * 1.001 and not (in_order and (row or span.end is None)):
                    raise Unusable("damaged video", f"{self.file} has no frame at {wanted:.3f} s, for row {row}")
                shape = shape or stored_shape(frame.height, frame.width, size, resize)
                yield self._shrink(frame, shape)

    def _go_to(self, seconds: float) -> None:
        here = 0.0 if self._frame is None else self._time
        if not here - self._period / 2 <= seconds <= here + SEEK_BEYOND_SECONDS:
            assert self._stream.time_base is not None
            self._container.seek(int(max(0, seconds - self._period) / self._stream.time_base), stream=self._stream)
            self._decoded, self._frame = self._container.decode(self._stream), None

    def _first_from(self, seconds: float) -> av.VideoFrame | None:
        while self._frame is None or self._time < seconds:
            if (frame := next(self._decoded, None)) is None:
                return None
            if frame.is_corrupt or frame.time is None:
                raise Unusable("damaged video", f"{self.file} has a damaged frame near {seconds:.3f} s")
            self._frame, self._time = frame, frame.time
        return self._frame

    def _shrink(self, frame: av.VideoFrame, shape: tuple[int, int]) -> Frame:
        """By the frame's own range and matrix. With none it is BT.601 in video range, which is what LeRobot writes."""
        options: dict[str, Any] = {"interpolation": SCALING, "src_color_range": frame.color_range, "threads": 1}
        # Shrinking the planes and then converting them is a third quicker than asking for both at once.
        planes = "rgb24" if frame.format.is_rgb else "yuv444p"
        small = self._scaler.reformat(frame, shape[1], shape[0], planes, dst_color_range=frame.color_range, **options)
        return self._converter.reformat(small, format="rgb24", **options).to_ndarray()

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except (av.FFmpegError, OSError) as error:
            # In a file that is cut short, FFmpeg may seek to before the start.
            if not isinstance(error, av.FFmpegError) and error.errno != errno.EINVAL:
                raise
            raise Unusable("damaged video", f"{self.file} is cut short or damaged ({error.strerror})") from None
