import os

import pytest
from click.testing import CliRunner
from hypothesis import settings

from opassay.cli.main import main
from opassay.runners.backends import Backend, NotInstalled

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already fill the cores.
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def backend():
    """Returns the backend of a name. Each is started once."""
    started = {}

    def get(name):
        if name not in started:
            started[name] = Backend(name, timeout=120)
        try:
            started[name].require()
        except NotInstalled as error:
            pytest.skip(str(error))
        return started[name]

    yield get
    for each in started.values():
        each.close()


@pytest.fixture
def cli():
    return lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def onnx_file(tmp_path):
    """Writes a graph, given in ONNX's text form, and returns its path."""
    import onnx

    def write(text, name="model.onnx", opsets='"": 20', **constants):
        model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]>\n{text}")
        model.graph.initializer.extend(onnx.numpy_helper.from_array(x, key) for key, x in constants.items())
        onnx.save(model, tmp_path / name)
        return tmp_path / name

    return write
