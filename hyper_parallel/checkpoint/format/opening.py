"""Opens a save of any version."""

import json

from hyper_parallel.checkpoint.format.checksums import as_damage, is_sealed, read_whole
from hyper_parallel.checkpoint.format.names import FORMAT, MANIFEST
from hyper_parallel.checkpoint.format.store import Save
from hyper_parallel.checkpoint.format.version_1 import SaveVersion1
from hyper_parallel.checkpoint.format.version_2 import VERSION, SaveVersion2
from hyper_parallel.checkpoint.storage.location import DamagedFileError, Location

_MAX_MANIFEST_BYTES = 16 << 20  # format 1 lists every file in it: this is some 50,000 ranks


class NewerFormatError(RuntimeError):
    """Not damage, so never a reason to fall back to an earlier save."""


def open_save(path: Location) -> Save:
    data = read_whole(file := path / MANIFEST, _MAX_MANIFEST_BYTES)
    with as_damage(file):
        manifest = json.loads(data)
        version = manifest["version"]
        if manifest["format"] != FORMAT or type(version) is not int or version < 1:
            raise ValueError("its format or version is unknown")
        if version == 1:
            return SaveVersion1(path, manifest)
        if version == VERSION and is_sealed(data):
            return SaveVersion2(path, manifest)
    # If the checksum holds with our version put back, then the version is what got damaged.
    restored = data.replace(b'"version": %d' % version, b'"version": %d' % VERSION)
    if version == VERSION or is_sealed(restored):
        raise DamagedFileError(f"{file} does not match its checksum")
    raise NewerFormatError(
        f"{file} is in checkpoint format version {version}, and this release reads up to version "
        f"{VERSION}. Upgrade hyper-parallel."
    )
