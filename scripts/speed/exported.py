"""An exported default model of each likelihood, in a process with only onnxruntime and NumPy."""

import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ldr import LDRModule
from ldr.export import write_onnx
from ldr.training import defaults, runner
from speed.likelihoods import _data
from speed.timing import Figure, process

_ROWS = 10_000

# It runs on one thread, and counts that thread's own time.
_SERVER = """
import pickle, statistics, sys, time
import onnxruntime

def timed(feed):
    started = time.process_time()
    return session.run(None, feed), time.process_time() - started

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
with open(sys.argv[2], "rb") as file:
    feed = pickle.load(file)
one = statistics.median(timed({k: x[i : i + 1] for k, x in feed.items()})[1] for i in range(200))
with open(sys.argv[2], "wb") as file:
    pickle.dump((one, *timed(feed)), file)
"""


def exported(device: str) -> Iterator[Figure]:
    """A tenth of the rows are of an unknown task, and a tenth miss a value."""
    for name, data in _data().items():
        module = LDRModule()
        steps = defaults.steps(data.stream, module.architecture_for(data), 1, device)
        runner.fit(module, data, None, accelerator=device, max_steps=steps, logger=False)
        rows = data.table.frame.sample(_ROWS, replace=True, random_state=0, ignore_index=True)
        rows = rows.astype({"task": str})
        rows.loc[::10, "task"], rows.loc[5::10, "x0"] = "new", np.nan
        with tempfile.TemporaryDirectory() as folder:
            path, exchange = Path(folder, "model.onnx"), Path(folder, "exchange")
            description = write_onnx(module.fitted, path)
            feed = {
                x["name"]: rows[x["column"]].to_numpy(object if x["type"] == "string" else float)
                for x in description["inputs"]
            }
            exchange.write_bytes(pickle.dumps(feed))
            cost, _ = process("-c", _SERVER, str(path), str(exchange))
            one, found, every = pickle.loads(exchange.read_bytes())
            megabytes = path.stat().st_size / 1e6
        expected = module.fitted.predict(rows)[description["outputs"]].to_numpy(float)
        yield Figure(
            f"exported {name}, {megabytes:.0f} MB",
            f"{1e3 * one:.2f} ms for one row",
            f"{every:.1f} s and {cost.gigabytes:.2f} GB for {_ROWS:,}",
            f"within {np.abs(np.column_stack(found) - expected).max():.0e} of predict",
        )
