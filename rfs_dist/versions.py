"""The versions of this package and of the libraries that a result depends on."""

from contextlib import suppress
lazy import platform
lazy from importlib import metadata

__version__ = "0.3.0"

LIBRARIES = (
    "torch",
    "triton",
    "accelerate",
    "transformers",
    "tokenizers",
    "reasoning-from-scratch",
    "peft",
    "math-verify",
)


def get_library_versions() -> dict[str, str]:
    versions = {"rfs_dist": __version__, "python": platform.python_version()}
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions
