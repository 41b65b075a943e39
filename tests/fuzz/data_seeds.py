"""A value for each form of pandas', pyarrow's, Pillow's and transformers'."""

import importlib.util

import pandas as pd
import pyarrow as pa
from PIL import Image, PngImagePlugin, TiffImagePlugin


def data_values():
    days = pd.date_range("2020-01-01", periods=2, tz="Europe/Paris")
    columns = {
        "plain": [1, 2],
        "objects": [(1,), None],
        "masked": pd.array([1, None]),
        "categorical": pd.Categorical(["a", None]),
        "zoned": days,
        "periods": pd.period_range("2020", periods=2, freq="M"),
        "intervals": pd.interval_range(0, 2),
        "sparse": pd.arrays.SparseArray([0, 1]),
        "texts": pd.array(["a", None], "string[python]"),
        "utf8": pd.array(["a", None], "string[pyarrow]"),
        "arrow": pd.array([1, None], "int8[pyarrow]"),
    }
    yield pd.DataFrame(columns)
    yield pd.Series([1, 2], days, name="a").set_flags(allows_duplicate_labels=False)
    yield from (pd.MultiIndex.from_product([[1], ["a"]]), pd.RangeIndex(2**21), pd.array([True]))
    yield [days[0], pd.Timedelta(1), pd.Period("2020"), pd.Interval(0, 1), pd.NA, pd.NaT]
    yield pa.table({"a": [[1], None], "b": pa.array(["x", "y"]).dictionary_encode()})
    yield pa.record_batch({"a": pa.nulls(3), "b": pa.array([1, 2, 3], pa.timestamp("s", "UTC"))})
    image = Image.new("P", (2, 2), (1, 2, 3))
    image.info = {"dpi": TiffImagePlugin.IFDRational(1, 2), "a": PngImagePlugin.iTXt("text")}
    yield from (image, Image.new("1", (9, 0)))
    if importlib.util.find_spec("transformers"):
        import tokenizers
        import transformers

        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
        yield transformers.BatchEncoding({"input_ids": [0]}, tokenizer.encode("a"))
        yield transformers.BatchFeature({"values": [0.5]})
