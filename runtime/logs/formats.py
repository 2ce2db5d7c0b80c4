"""Which reader a file needs, and what to do with a format that has none."""

from collections.abc import Callable
from pathlib import Path

from ...codegen import InputError
from .cells import Column, Table
from .instruments import tdms_columns, ulog_columns
from .matlab import matlab_columns
from .parquet import parquet_columns
from .text import read_text
from .workbooks import read_workbook

# By extension: the format's name, its reader, and the remedy for a file that the reader rejects.
_BINARY: dict[str, tuple[str, Callable[[Path], list[Column]], str]] = {
    ".mat": ("MAT-file", matlab_columns, "Save each signal as a plain array or a structure with time, with save -v7."),
    ".ulg": ("ULog file", ulog_columns, "Copy it from the autopilot again."),
    ".tdms": ("TDMS file", tdms_columns, "Copy it again, or export it as CSV."),
    ".parquet": ("Parquet file", parquet_columns, "Write it again, or export it as CSV."),
}
_BINARY |= {".ulog": _BINARY[".ulg"], ".pq": _BINARY[".parquet"]}

# Extensions, the format's name, and how to convert it.
_UNREAD = (
    (".bag .db3 .mcap", "a ROS bag or an MCAP recording", "Open it in PlotJuggler, and export the topics as CSV"),
    (".mf4 .mdf", "an ASAM MDF measurement", "Convert it with asammdf: MDF(path).to_dataframe().to_csv('log.csv')"),
    (".blf", "a Vector CAN log", "Decode its signals with python-can, cantools and your DBC file, and save a CSV"),
    (".bin .tlog", "an ArduPilot log or raw binary", "For ArduPilot, run mavlogdump.py --format csv --types TYPE"),
    (".bbl .bfl", "a Betaflight blackbox log", "Convert it to CSV with blackbox_decode"),
    (".h5 .hdf5 .hdf .nc", "an HDF5 or NetCDF file", "Read it with h5py or xarray, and save a CSV or Parquet file"),
    (".xls .xlsb .ods .numbers", "a spreadsheet other than .xlsx", "Save it as .xlsx or CSV"),
    (".mldatx", "a Simulation Data Inspector session", "Export the run to a workbook"),
    (".wfm .isf .trc", "an oscilloscope's binary waveform", "Save the waveform as CSV on the oscilloscope"),
    (".npy .npz", "a NumPy file", "Save the arrays with numpy.savetxt, or pass Log.from_columns in Python"),
    (".pkl .pickle", "a Python pickle", "If you trust it, load it and save the table with to_csv"),
    (".feather .arrow", "an Arrow file", "Convert it: pandas.read_feather(path).to_parquet('log.parquet')"),
    (".json .jsonl .ndjson", "JSON", "Convert it: pandas.read_json(path).to_csv('log.csv'), with lines=True for JSONL"),
    (".db .sqlite .sqlite3", "a database", "Export the table: sqlite3 -header -csv FILE 'select * from TABLE'"),
    (".wav", "a WAV recording", "Read it with scipy.io.wavfile, and save the channels with numpy.savetxt"),
    (".zip .gz .bz2 .xz .zst .7z .tar", "an archive", "Unpack it first"),
    (".tdms_index", "the index of a TDMS file", "Give the .tdms file beside it"),
)
_OFTEN_TEXT = (".bin", ".xls", ".trc", ".mdf", ".db")  # loggers also give these extensions to plain tables


def read_table(path: Path, sheet: str | None) -> Table:
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xlsm"):
        return read_workbook(path, sheet)
    if suffix in _BINARY:
        return _read_binary(path, *_BINARY[suffix])
    for suffixes, name, remedy in _UNREAD:
        if suffix in suffixes.split():
            refusal = InputError(f"'{path}' looks like {name}, which trimtab does not read. {remedy}.")
            if suffix not in _OFTEN_TEXT:
                raise refusal
            try:
                return read_text(path)
            except InputError as error:
                raise refusal from error
    return read_text(path)


def _read_binary(path: Path, name: str, read: Callable[[Path], list[Column]], remedy: str) -> Table:
    try:
        columns = read(path)
    except (InputError, PermissionError):
        raise
    except Exception as error:  # each library fails in its own ways on a damaged file
        raise InputError(f"'{path}' is not a readable {name} ({error}). {remedy}") from error
    if not columns:
        raise InputError(f"'{path}' holds no vectors of real numbers. {remedy}")
    return Table.of(columns)
