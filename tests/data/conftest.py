import json

import pytest

from mpcl.tools.cli import main


@pytest.fixture
def run(tmp_path, capsys):
    """Saves the content, if there is any, and gives the records or else the message."""

    def run(name, content=None, *arguments):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        code = main(["data", str(tmp_path / name), "--jsonl", *arguments])
        out, err = capsys.readouterr()
        assert err or not code
        run.warning = err
        return err if code else [json.loads(line) for line in out.split("\n")[:-1]]

    return run
