"""What may happen to one of a store's files. Each takes its path and a `random.Random`."""

import hashlib
import os
import shutil


def flip_a_bit(path, draw):
    """As a failing disk does, it leaves the file's size and the time of its content alone."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(at := draw.randrange(before.st_size))
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1 << draw.randrange(8)]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def cut_short(path, draw):
    os.truncate(path, draw.randrange(path.stat().st_size))


def empty(path, draw):
    os.truncate(path, 0)


def remove(path, draw):
    path.unlink()


def overwrite(path, draw):
    path.write_bytes(draw.randbytes(path.stat().st_size))


def replace_with_a_neighbour(path, draw):
    """Another blob, or another version's manifest, is renamed into its place."""
    others = [x for x in sorted(path.parent.iterdir()) if x != path and x.is_file()]
    others = [x for x in others if x.stat().st_size] or [__file__]
    shutil.copyfile(draw.choice(others), copy := path.with_name(".copy"))
    copy.replace(path)


def replace_with_a_folder(path, draw):
    path.unlink()
    path.mkdir()


def replace_with_a_pipe(path, draw):
    path.unlink()
    os.mkfifo(path)


DAMAGES = [
    *(flip_a_bit, cut_short, empty, remove, overwrite),
    *(replace_with_a_neighbour, replace_with_a_folder, replace_with_a_pipe),
]


def blob_of(store, content):
    return store / "model-store/blobs" / hashlib.sha256(content).hexdigest()
