import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_cache.entry import DamagedEntryError, Entry

ENTRY = Entry("exp-float32-sm_90-0a", b"\x7fELF\0\1", ".entry exp", {"target": "sm_90"})


@settings(derandomize=True, max_examples=50, database=None, deadline=None)
@given(binary=st.binary(), ptx=st.text())
def test_an_entry_survives_encoding(binary, ptx):
    entry = Entry("id", binary, ptx, {"entries": [ptx]})
    assert Entry.decode("id", entry.encode()) == entry


def test_every_flipped_byte_and_every_truncation_is_noticed():
    value = ENTRY.encode()
    for position in range(len(value)):
        flipped = value[:position] + bytes([value[position] ^ 1]) + value[position + 1 :]
        for damaged in (flipped, value[:position]):
            with pytest.raises(DamagedEntryError):
                Entry.decode(ENTRY.id, damaged)


def test_a_sound_entry_under_another_id_is_damaged():
    with pytest.raises(DamagedEntryError):
        Entry.decode("log-float32-sm_90-0a", ENTRY.encode())
