"""Giving a source of image files the range of its pixel values. It imports no torch."""

from dataclasses import replace

from ringdance.data.files.file_list import FileData
from ringdance.data.pixel_survey import survey_pixels
from ringdance.data.readers.source import Source


def with_pixel_range(source: Source, files: FileData) -> tuple[Source, FileData]:
    """Measure the range unless the source has one. Returns the files with notes on their pixels."""
    surveyed = files.train if len(files.train) else files.val
    pixel_range, notes = survey_pixels(surveyed, source.decoding)
    decoding = replace(source.decoding, pixel_range=pixel_range or source.decoding.pixel_range)
    return replace(source, decoding=decoding), replace(files, notes=(*files.notes, *notes))
