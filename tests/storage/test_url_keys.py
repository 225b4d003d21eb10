"""What counts as a key in a URL, whatever characters a password holds."""

import base64
import random
import re
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
import wandb
import yaml
from lightning.pytorch.loggers import CSVLogger
from PIL import Image

from feedline import ConfigError, FeedlineError, StorageError
from feedline.cli import main
from feedline.datamodules import CombinedDataModule, Feature, ImageDataModule, SequenceDataModule, TrajectoryDataModule
from feedline.logins import without_keys
from feedline.storage.network.urls import locate
from feedline.testing.probe import Probe, quiet_trainer
from feedline.util.hparams import with_plain_urls
from support import corpora, servers, sources
from support.pictures import write_kind
from support.served import module
from support.speech import clips
from support.trajectories import FORMATS

PIECES = [*"@/:#?&= '\"\\,;[]{}*", "::", "123", "hush", "hush", "hush"]


def passwords(count):
    generator = random.Random(0)
    for _ in range(count):
        yield "".join(generator.choices(PIECES, k=generator.randint(1, 5))) + "hush"


@pytest.mark.parametrize("start", ["http://me", "https://me@lab.org", "s3://KEY"])
@pytest.mark.parametrize("end", ["127.0.0.1:1/a.tar", "data.example.org/my set/a@2x.tar", "store/a.tar", "store"])
def test_no_password_is_shown_and_none_is_taken_for_a_server(start, end):
    plain = f"{start.partition(':')[0]}://{end}"
    for password in passwords(400):
        url = f"{start}:{password}@{end}"
        if re.match(r"https://me@lab.org:\d+[/?#].*@store", url):
            continue  # that is a valid URL of lab.org, with no password
        assert without_keys(url) == plain, url
        assert without_keys(f"Cannot read '{url}': no.") == f"Cannot read '{plain}': no.", url
        try:
            assert str(locate(url)) == plain, url
        except ConfigError as refusal:
            assert "%2F" in str(refusal) and "hush" not in str(refusal), url
            assert end.startswith("store") or start.endswith(".org"), url


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://h/my set/a.tar?sig=hush", "https://h/my set/a.tar"),
        ("https://h/a.tar?name=it's mine&sig=hush is gone", "https://h/a.tar is gone"),
        ("https://h/a.tar?from=https://b/c&sig=hush", "https://h/a.tar"),
        ("https://me:hush@h/a.tar?mail=me@example.org&sig=hush", "https://h/a.tar"),
        ("['https://h/a?hush', 'https://me:hush@h/b']", "['https://h/a', 'https://h/b']"),
        ("az://box/a.tar?sv=1&sig=hush", "az://box/a.tar"),
        ("https://hush@h/a.tar", "https://h/a.tar"),
        ("http://me:hush@[::1]:80/a.tar", "http://[::1]:80/a.tar"),
        ("https://me:hush@example.org/set@v2/a.tar", "https://example.org/set@v2/a.tar"),
        (str(Path("/home", "https://me:hush@h/a.tar")), "/home/https:/h/a.tar"),
        ("http://localhost:80/set@v2/a.tar", None),
        ("http://data.example.org:80/set@v2/a.tar", None),
        ("file://C:/set@v2/a.tar", None),
        ("Is it http://h/a? Ask me@example.org.", None),
    ],
)
def test_keys_go_and_all_else_stays(text, expected):
    assert without_keys(text) == (expected or text)


@pytest.mark.parametrize("served", ["http"], indirect=True)
@pytest.mark.parametrize("password", ["p@hush", "123/hush", "my hush", "#hush?a=b", "a@b/c:hush", "a::{b,hush}"])
def test_the_server_gets_an_unescaped_password_whole(served, password):
    url = served.url(write_kind("shards", served.folder))
    data = ImageDataModule(train=url.replace("://", f"://me:{password}@"), resize=8)
    data.batch("train", [0])
    sent = {headers["Authorization"] for _, headers, _ in served.proxy.log}
    assert sent == {"Basic " + base64.b64encode(f"me:{password}".encode()).decode()}
    assert data.hparams["train"] == url


@pytest.mark.parametrize("served", ["http"], indirect=True)
def test_every_argument_that_takes_a_url_keeps_its_keys_to_itself(served):
    def url(name):
        return f"{served.root}/{name}".replace("://", "://me:1/hush @hush@") + "?sig=hush"

    Path("names.txt").write_text("a\n")
    Path("manifest.csv").write_text("path,text\na.wav,one\n")
    pictures = write_kind("shards", Path("pictures"))
    modules = [
        SequenceDataModule(train="names.txt", inputs=[Feature(url("mel"), ".npy")]),
        SequenceDataModule(train="manifest.csv", audio_root=url("audio"), labels=[url("labels.csv")]),
        ImageDataModule(train=pictures, masks=url("masks")),
        ImageDataModule(train=[url("a.tar")], val={"near": Path(url("b.tar"))}),
    ]
    for data in modules:
        with pytest.raises(FeedlineError) as caught:
            data.setup()
        assert "hush" not in repr([caught.value, data.hparams, data.state_dict()])


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (["--data.train=http://me:my hush@store/a.tar", "--print_config"], "train: http://store/a.tar"),
        (["--data.storage_options={secret: hush}", "--print_config"], "storage_options: null"),
        (["--data.train=http://store/a.tar?ticket=hush", "--print_config"], "train: http://store/a.tar\n"),
        (["--trainer.default_root_dir=http://me:hush@store/a?id=7&sig=hush", "--print_config"], "store/a?id=7\n"),
        (["--data.train", "http://me:my", "hush@store/a.tar"], "Put quotes around"),
    ],
)
def test_the_command_line_repeats_no_key(words, shown, capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--model=Classifier", "--data=ImageDataModule", *words])
    printed = "".join(capsys.readouterr())
    assert shown in printed and "hush" not in printed


@pytest.mark.slow
@pytest.mark.parametrize("served", ["http"], indirect=True)
def test_runs_on_served_features_labels_and_masks_write_no_key(served, capfd, recwarn):
    def url(name):
        return f"{served.root}/{name}".replace("://", "://me:1/hush @hush@")

    clips(served.folder / "audio", 4)
    (served.folder / "labels.csv").write_text("name,label\n0,a\n1,b\n2,a\n3,b\n")
    for folder, mode in (("images", "RGB"), ("masks", "L")):
        (served.folder / folder).mkdir()
        for number in range(4):
            Image.fromarray(np.full((8, 8), number, np.uint8)).convert(mode).save(
                served.folder / folder / f"{number}.png"
            )
    Path("names.txt").write_text("0\n1\n2\n3\n")
    Path("manifest.csv").write_text("path,text\n0.wav,one\n1.wav,two\n")
    cached = {"cache_dir": "cache", "cache_limit": "1MB", "pack": True}
    features, labels = [Feature(url("audio"), ".wav")], url("labels.csv?sig=hush")
    modules = [
        SequenceDataModule(train="names.txt", val="names.txt", inputs=features, labels=labels, **cached),
        SequenceDataModule(train="manifest.csv", audio_root=url("audio"), **cached),
        ImageDataModule(train=url("images"), val=url("images"), masks=url("masks"), **cached),
    ]
    for number, data in enumerate([*modules, CombinedDataModule(modules=modules[:1] * 2)]):
        trainer = quiet_trainer(max_steps=1, limit_val_batches=0, logger=CSVLogger("logs"))
        trainer.fit(Probe(), data)
        trainer.save_checkpoint(f"{number}.ckpt")
    check_no_key_is_out(capfd, recwarn)


@pytest.mark.slow
@pytest.mark.parametrize("served", ["http"], indirect=True)
@pytest.mark.parametrize("kind", [*sources.KINDS, *corpora.LAYOUTS, *FORMATS])
def test_no_source_keeps_a_key(served, kind, capfd, recwarn):
    if kind in sources.KINDS:
        module, source = sources.write_source(kind, served.folder)[0], served.folder
    elif kind in FORMATS:
        module, source = TrajectoryDataModule, FORMATS[kind](served.folder)[0]
    else:
        module, source = SequenceDataModule, corpora.write_corpus(kind, served.folder)
    url = served.url(source).replace("://", "://me:1/hush @hush@")
    data = module(train=url, cache_dir="cache", cache_limit="1MB")
    next(iter(data.train_dataloader()))
    assert "hush" not in repr([data.hparams, data.state_dict()])
    check_no_key_is_out(capfd, recwarn)


def check_no_key_is_out(capfd, recwarn):
    assert [file for file in Path().rglob("*") if file.is_file() and b"hush" in file.read_bytes()] == []
    assert "hush" not in repr([capfd.readouterr(), [each.message for each in recwarn]])


@pytest.mark.parametrize("words", [["a.tar", "--storage_options", "{secret: hush"], ["http://me:my", "hush@store/a"]])
def test_inspect_repeats_no_key(words, capsys):
    with pytest.raises(SystemExit):
        main(["inspect", *words])
    assert "hush" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("query", "kept"),
    [
        ("?id=7&tokenizer=bert", "?id=7&tokenizer=bert"),
        ("?7", "?7"),
        ("?access_token=hush&id=7&apiKey=hush", "?id=7"),
        ("?X-Amz-Credential=hush&X-Amz-Date=1&X-Amz-Signature=hush&versionId=3", "?versionId=3"),
        ("?AWSAccessKeyId=hush&Signature=hush", ""),
        ("?id=7&from=https%3A%2F%2Fme%3Ahush%40example.org%2Fa", "?id=7"),
    ],
)
def test_outside_the_data_a_url_keeps_the_fields_that_choose_its_file(query, kept):
    url, plain = f"https://me:hush@example.org/get{query}", "https://example.org/get"
    saved = with_plain_urls({"model": {"weights": url}, "data": {"train": url}})
    assert saved == {"model": {"weights": plain + kept}, "data": {"train": plain}}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("see https://me:p%40ss@host:80/a.tar?sig=x&y=z now", "see https://host:80/a.tar now"),
        ("s3://KEY:se/cret@bucket/a?.tar", "s3://bucket/a?.tar"),
        ("https://h/a.tar?s=1::https://h/b.tar?s=2", "https://h/a.tar::https://h/b.tar"),
        *((each, each) for each in ("http://host:8080/a@2x.png", "hf://datasets/a/b@main/c", "/data/a?b:c@d")),
    ],
)
def test_what_counts_as_a_key(text, expected):
    assert without_keys(text) == expected


@pytest.mark.parametrize("given_in", ["the URL", "storage_options"])
@pytest.mark.sampled(4)
def test_keys_reach_the_server_and_nothing_else(served, given_in, capfd, monkeypatch, tmp_path):
    url, options = served.url(write_kind("shards", served.folder)), served.options.get("storage_options", {})
    if served.scheme == "http" and given_in == "the URL":
        url = url.replace("://", f"://{servers.KEY}:{servers.SECRET}@") + f"?signature={servers.KEY}"
    elif served.scheme == "http":
        options = {"headers": {"Authorization": f"Bearer {servers.KEY}"}}
    elif given_in == "the URL":
        url = url.replace("://", f"://{options.pop('key')}:{options.pop('secret')}@")
    command = ["fit", "--config=digits", "--data=ImageDataModule", f"--data.train={url}", f"--data.val={url}"]
    command += [
        f"--data.test={url}",
        "--data.val_fraction=null",
        f"--data.storage_options={yaml.safe_dump(options, default_flow_style=True)}",
    ]
    command += [
        "--data.resize=8",
        "--data.cache_dir=cache",
        "--data.cache_limit=1MB",
        "--model.channels=3",
        "--data.mean=99",
        "--data.std=50",
        "--data.batch_size=4",
    ]
    command += ["--trainer.max_steps=2", "--trainer.accelerator=cpu"]
    monkeypatch.setattr(sys, "argv", ["feedline", *command])
    wandb.teardown()  # so that it reads the command line again
    assert (
        main(command) == 0
        and main(["inspect", url.replace("s-{08..09}", "s-08"), "--storage_options", yaml.safe_dump(options)]) == 0
    )
    assert all("Authorization" in headers for _, headers, _ in served.proxy.log)
    wandb.teardown()

    served.proxy.fault = lambda _: 403
    assert main(command) == 1
    wandb.finish()
    with pytest.raises(SystemExit):
        main([*command, f"--data.storage_options=[{servers.KEY}]"])
    with pytest.raises(StorageError) as caught:
        module(url, storage_options=options).setup()
    written = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}
    assert {".ckpt", ".yaml", ".wandb", ".npz"} <= {file.suffix for file in written}
    written["output"] = "".join([*capfd.readouterr(), *traceback.format_exception(caught.value)]).encode()
    assert [name for name, each in written.items() if servers.KEY.encode() in each or b"up/secret" in each] == []
