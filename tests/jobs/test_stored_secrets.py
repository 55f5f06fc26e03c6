"""A password in a user's code, or a value from the environment, is neither stored nor shown."""

import json
import sys

import pytest

from ps_trainer import Predictor, UserError, variables
from ps_trainer.config import load
from ps_trainer.storage import redact
from ps_trainer.store.snapshot import read_chain

PASSWORD, TOKEN = "pw-in-a-sibling", "tok-9f2c71"
MODEL = """
import torch
from settings import FACTOR

class Net(torch.nn.Module):  # the model's own file
    def __init__(self, schema, token=None):
        super().__init__()
        if token and not token.startswith("tok-9"):
            raise KeyError(token)
        self.layer = torch.nn.Linear(schema.width, 1)

    def forward(self, batch):
        logits = FACTOR * self.layer(batch.embeddings)
        return logits
"""
ROW = {"price": 0.5, "user": 1, "item": 2, "tags": "3"}


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)
    monkeypatch.setattr(variables, "_read", {})
    monkeypatch.setattr(variables, "url_parts", {})


def write_model(site, code=MODEL, factor=2):
    site.settings["model.name"] = "model.py:Net"
    (site.folder / "model.py").write_text(code)
    (site.folder / "settings.py").write_text(f"FACTOR, PASSWORD = {factor}, '{PASSWORD}'")


def holders(site, text):
    """The top folders of the output in which some file holds the text."""
    output = site.folder / "output"
    files = (path for path in output.rglob("*") if path.is_file() and text.encode() in path.read_bytes())
    return {path.relative_to(output).parts[0] for path in files}


def test_an_exported_model_stores_no_sibling_and_may_still_be_edited_for_a_new_feature(site, monkeypatch):
    write_model(site)
    site.settings |= {"model.args": {"token": "${TOKEN}"}, "data.sparse": ["user", "item"]}
    site.write_days(1, 100)
    site.traces = True
    assert "holds a copy" not in site.train()
    site.command("rollback", "output", "--to", "20240101/4")
    assert holders(site, PASSWORD) == holders(site, TOKEN) == set()
    assert holders(site, "the model's own file") == {"checkpoints"}
    with monkeypatch.context() as serving:
        serving.delenv("TOKEN")
        assert Predictor(site.folder / "output").predict([{"price": 1, "user": 1, "item": 2}]).shape == (1,)

    site.settings["data.sparse"] = [{"name": "tags", "separator": "|"}, "user", "item"]
    edited = MODEL.replace("return logits", 'return logits + batch.sparse["tags"][:, :1]')
    write_model(site, edited)
    site.traces = False  # only the stored program matters from here on
    console = site.command("check", site.write_config())
    assert 'feature "tags" is new' in console and "start fresh" not in console and "caught up" not in console
    write_model(site, edited + "\n", factor=30)  # the new line has this process load the file again
    assert "does not score as the old one did" in site.command("check", site.write_config())


def test_a_model_that_is_served_from_source_names_its_files_and_needs_its_variable(site, monkeypatch):
    write_model(site)  # this site's jobs export no model
    site.settings["model.args"] = {"token": "${TOKEN}"}
    site.write_days(1, 100)
    notice = "every dump and checkpoint holds a copy of model.py, settings.py"
    assert f"Warning   {notice}" in site.command("check", site.write_config())
    site.train()
    assert notice in site.output.read("logs/server-0.log").decode() and not holders(site, TOKEN)
    (site.folder / "settings.py").unlink()
    assert Predictor(site.folder / "output").predict([ROW]).shape == (1,)
    monkeypatch.delenv("TOKEN")
    with pytest.raises(UserError, match=r"model\.args\.token: .* export TOKEN here too"):
        Predictor(site.folder / "output")


def test_a_model_that_quotes_its_token_in_an_error_does_not_show_it(site, monkeypatch):
    write_model(site)
    site.settings["model.args"] = {"token": "${TOKEN}"}
    monkeypatch.setenv("TOKEN", "expired-token")
    console = site.command("check", site.write_config(), expect=2)
    assert "KeyError: '${TOKEN}'" in console and "expired-token" not in console


def test_a_commands_token_is_read_wherever_the_command_runs_and_shows_nowhere(site, monkeypatch):
    script = 'case "$1" in key=tok-9*) cat;; *) echo "refused $${1}" >&2; exit 3;; esac'
    site.settings |= {"data.command": ["sh", "-c", script, "sh", "key=${TOKEN}"], "model.name": "lr"}
    site.write_days(1, 100)
    assert TOKEN not in site.train() and not holders(site, TOKEN)
    assert read_chain(site.output, site.records[-1].dump)[-1].spec.data.command[-1] == "key=${env.TOKEN}"
    predict = "predict", "output", site.partition(0) / "part-0.csv", "--out", "scores.csv"
    assert "Scored 100 rows" in site.command(*predict)
    monkeypatch.delenv("TOKEN")
    assert "export TOKEN here too" in site.command(*predict, expect=2)

    monkeypatch.setenv("TOKEN", "expired-token")
    site.write_days(2, 100)
    console = site.train(expect=2)
    assert "refused key=${TOKEN}" in console and "expired-token" not in console
    assert not holders(site, "expired-token")


@pytest.mark.parametrize(
    ("written", "value", "shown"),
    [
        ("https://host/${X}/%Y%m%d/%H", TOKEN, "https://host/${X}/20240101/00"),
        ("https://host/%Y%m%d/${X}/%H", TOKEN, "https://host/20240101/${X}/00"),
        ("${X}/%Y%m%d/%H", f"https://host/{TOKEN}", "${X}/20240101/00"),
        ("ftp://${X}@host/%Y%m%d/%H", TOKEN, "ftp://${X}@host/20240101/00"),
        ("s3://key:${X}@bucket/%Y%m%d/%H", TOKEN, "s3://bucket/20240101/00"),
        ("s3://${X}/%Y%m%d/%H", "bucket", "s3://bucket/20240101/00"),
    ],
)
def test_a_url_shows_no_variable_that_could_be_a_credential(site, monkeypatch, written, value, shown):
    monkeypatch.setenv("X", value)
    config = load(site.write_config(), {"data.path": written})
    (url,) = config.data.path
    assert url == written.replace("${X}", value) and TOKEN not in json.dumps(config.public())
    assert redact(url.replace("%Y%m%d", "20240101").replace("%H", "00")) == shown


def test_sizes_are_stored_by_value_and_other_arguments_by_reference(site, monkeypatch):
    for name, value in {"SIZES": "[64, 32]", "RATE": "0.25", "PIN": "80417723"}.items():
        monkeypatch.setenv(name, value)
    urls = ["pg://me:${TOKEN}@host/db", "https://host/a?key=${TOKEN}", "pg://me:written-out@host/${TOKEN}"]
    args = {"sizes": "${SIZES}", "rate": "${RATE}", "pin": "${PIN}", "urls": urls}
    assert load(site.write_config(), {"model.name": "m.py:Net", "model.args": args}).public_spec().args == {
        "sizes": [64, 32],
        "rate": 0.25,
        "pin": "${env.PIN}",
        "urls": ["pg://me:${env.TOKEN}@host/db", "https://host/a?key=${env.TOKEN}", "pg://host/${env.TOKEN}"],
    }
    assert load(site.write_config(), {"model.args.size": "${PIN}"}).public_spec().args == {"size": 80417723}


def test_a_script_that_a_variable_names_is_found_beside_the_config(site, monkeypatch):
    (site.folder / "parse.py").touch()
    monkeypatch.setenv("SCRIPT", "parse.py")
    monkeypatch.setenv("PYTHON", sys.executable)
    config = load(site.write_config(), {"data.command": ["${PYTHON}", "${SCRIPT}"]})
    assert config.data.command == ("${env.PYTHON}", f"{site.folder}/${{env.SCRIPT}}")
