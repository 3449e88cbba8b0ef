import pytest

from mf_scale.cli import main


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        assert main(line.split()) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run
