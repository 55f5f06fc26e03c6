"""The magic bytes of binary formats: of those that are read, and of those that an error names."""

import re

_TABLES = {
    rb"PAR1\x15": "parquet",
    rb"ORC.{0,200}?[\x00\x08]": "orc",
    rb"ARROW1\x00\x00|\xff\xff\xff\xff..[\x00-\x0f]\x00": "arrow",
}
_OWN_READER = "convert it to Parquet, or read it with a function in data.reader"
_UNPACK = "unpack it, or have data.command or data.reader do so"
_UNREAD = {
    rb"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    rb".{257}ustar( {2})?\x00": f"a tar archive; {_UNPACK}",
    rb"7z\xbc\xaf|Rar!\x1a": f"a 7z or RAR archive; {_UNPACK}",
    rb"\xff\x06\x00\x00sNaPpY|\x82SNAPPY": f"compressed with Snappy; {_UNPACK}",
    rb"\x89LZO": f"compressed with LZO; {_UNPACK}",
    rb"Obj\x01.{0,4000}?avro\.": f"an Avro file; {_OWN_READER}",
    rb"SEQ[\x04-\x06]|RCF\x01[\x00\x01]": f"a Hadoop SequenceFile or RCFile; {_OWN_READER}",
    rb"(?!\x00{3})...\x00{5}....[\x0a\x12]": f"a TFRecord file; {_OWN_READER}",
    # Hadoop's blocks have no magic bytes, but start with two lengths. UTF-32 and zeros are excluded.
    rb"(?!\x00{4}|(\x00\x00..){4}\x00\x00\x00)(\x00[\x00-\x08]..){2}": (
        f"compressed with Hadoop's snappy or lz4 codec; {_UNPACK}"
    ),
    rb"\x93NUMPY": f"a NumPy array; {_OWN_READER}",
    rb"\x80[\x04\x05]\x95": f"a pickle; {_OWN_READER}",
    rb"\x89HDF": f"an HDF5 file; {_OWN_READER}",
    rb"SQLite format 3\x00|.{8}DUCK.\x00": f"a database; {_OWN_READER}",
}


def table_format(head: bytes) -> str | None:
    """Names the format of a file that pyarrow reads."""
    return _first_match(_TABLES, head)


def unread_format(head: bytes) -> str | None:
    """Names a format that has no built-in reader, and says what to do about it."""
    return _first_match(_UNREAD, head)


def _first_match(meanings: dict[bytes, str], head: bytes) -> str | None:
    return next((meanings[pattern] for pattern in meanings if re.match(pattern, head, re.DOTALL)), None)
