"""Looks at the files of a conversion."""

from omnigrpo.core.results.files import checksums, file_names


def written_at(folder):
    return {file.name: file.stat().st_mtime_ns for file in folder.glob("*.distcp")}


def contents(folder):
    return checksums(folder, file_names(folder))
