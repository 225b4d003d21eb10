"""`feedline inspect --model`, against the models' own preprocessing."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import yaml
from PIL import Image

import feedline
from feedline.cli import main
from feedline.cli.configs import data_parser, datamodule_from
from feedline.datamodules import ImageDataModule
from feedline.examples.fine_tuning import TimmClassifier
from feedline.examples.recogniser import spoken
from support import objects, shapes, texts

pytestmark = pytest.mark.slow  # as importing either library takes seconds

QUICKLY = ["--trainer.max_steps=2", "--trainer.logger=false", "--data.batch_size=2", "--data.num_workers=0"]
SMALL_BATCHES = {
    "openai/whisper-tiny": ["--data.batch_size=1"],
    "facebook/wav2vec2-base-960h": ["--data.max_batch_seconds=12"],
}
PROCESSORS = {
    "squashed": ("ViTImageProcessor", {"size": {"height": 32, "width": 32}}),
    "cropped": ("BitImageProcessor", {"size": {"shortest_edge": 37}, "crop_size": 32}),
    "by a share": ("ConvNextImageProcessor", {"size": {"shortest_edge": 32}, "crop_pct": 0.9}),
    "large": ("ConvNextImageProcessor", {"size": {"shortest_edge": 384}}),
    "both": ("DeiTImageProcessor", {"size": {"height": 37, "width": 37}, "crop_size": 32}),
    "BGR": ("MobileViTImageProcessor", {"size": {"shortest_edge": 37}, "crop_size": 32}),
}


@pytest.fixture
def photos():
    noise = np.random.default_rng(0)
    for number in range(12):
        file = Path(f"photos/{('ant', 'bee')[number % 2]}/{number:02}.png")
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise.integers(0, 256, (40 + 3 * number, 67 - number, 3), np.uint8)).save(file)
    return Path("photos")


def small_transformer(kind, options):
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic", num_labels=5)
    transformers.ResNetForImageClassification(config).save_pretrained("model")
    getattr(transformers, kind)(**options).save_pretrained("model")
    return "model"


def small_timm():
    import timm

    overlay = {"input_size": (3, 32, 32), "crop_pct": 0.9, "mean": (0.1, 0.2, 0.3)}
    network = timm.create_model("test_resnet", pretrained_cfg_overlay=overlay)
    timm.models._hub.save_for_hf(network, "model", safe_serialization=True)
    return "model"


def own_preprocessing(model):
    name = model["init_args"]["name"]
    if "Timm" in model["class_path"]:
        import timm

        return timm.data.create_transform(**timm.data.resolve_model_data_config(timm.create_model(name)))
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(name, backend="pil")
    return lambda image: processor(image, return_tensors="pt")["pixel_values"][0]


def config_of(capsys, source, model):
    capsys.readouterr()
    assert main(["inspect", str(source), "--model", model]) == 0
    Path("mine.yaml").write_text(printed := capsys.readouterr().out)
    return yaml.safe_load(printed)


def check_preprocessing(config, files):
    processor, own = ImageDataModule(**config["data"]["init_args"]).processor(), own_preprocessing(config["model"])
    for file in files:
        torch.testing.assert_close(processor(file)["image"][0], own(Image.open(file).convert("RGB")))


def predictions(source, *flags):
    assert main(["fit", "--config=mine.yaml", "--resume=first", *QUICKLY, *flags]) == 0
    assert main(["predict", "--resume=first", str(source), "--output=found.csv"]) == 0
    with open("found.csv", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("name", PROCESSORS)
def test_the_config_equals_an_image_processor(name, photos, capsys):
    check_preprocessing(config_of(capsys, photos, small_transformer(*PROCESSORS[name])), photos.glob("*/*"))


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_three_commands_go_from_a_folder_to_predictions(library, photos, capsys):
    name = small_timm() if library == "timm" else small_transformer(*PROCESSORS["cropped"])
    config = config_of(capsys, photos, name)
    rows = predictions(shutil.copytree(photos / "ant", "new"))
    assert [row["name"] for row in rows] == [f"{number:02}.png" for number in range(0, 12, 2)]
    assert {row["label"] for row in rows} <= {"ant", "bee"}
    served = feedline.load_processor(next(Path().glob("**/first/**/*.ckpt")))("new/00.png")["image"][0]
    torch.testing.assert_close(served, own_preprocessing(config["model"])(Image.open("new/00.png")))


def test_float_files_never_get_statistics_for_bytes(capsys):
    for number in range(12):
        file = Path(f"depths/{('near', 'far')[number % 2]}/{number}.tif")
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(number).random((40, 40), np.float32)).save(file)
    assert main(["inspect", "depths", "--model", "test_resnet"]) == 1
    assert "has images of floats" in capsys.readouterr().err


def test_several_labels_are_each_predicted(photos, capsys):
    cells = ["ant", '"ant,bee"', '"bee,cat"']
    rows = [f"{file.relative_to(photos)},{cells[number % 3]}" for number, file in enumerate(photos.glob("*/*"))]
    (photos / "all.csv").write_text("\n".join(["image,labels", *rows]))
    model = config_of(capsys, photos / "all.csv", small_timm())["model"]["init_args"]
    assert model["classes"] == 3
    scores = torch.tensor([yaml.safe_load(row["scores"]) for row in predictions(photos / "ant")])
    checkpoint = next(Path().rglob("*.ckpt"))
    network, processor = TimmClassifier.load_from_checkpoint(checkpoint).eval(), feedline.load_processor(checkpoint)
    images = torch.cat([processor(file)["image"] for file in sorted(photos.glob("ant/*"))])
    torch.testing.assert_close(scores, network(images).sigmoid())


def test_a_timm_model_becomes_a_segmenters_backbone(photos, capsys):
    Path("set/masks").mkdir(parents=True)
    shutil.copytree(photos / "ant", "set/images")
    for file in Path("set/images").iterdir():
        Image.open(file).convert("1").save(Path("set/masks", file.name))
    config = config_of(capsys, "set", small_timm())
    assert config["model"]["class_path"].endswith("Segmenter") and config["model"]["init_args"]["pretrained"]
    assert config["data"]["init_args"]["mean"] == [25.5, 51, 76.5]
    sizes = [yaml.safe_load(row["mask"])["size"] for row in predictions(photos / "bee")]
    assert sizes == [list(Image.open(file).size[::-1]) for file in sorted(photos.glob("bee/*"))]


@pytest.mark.parametrize(
    "name",
    [
        "resnet18.a1_in1k",
        "timm/resnet50.a1_in1k",
        "microsoft/resnet-50",
        "google/vit-base-patch16-224",
        "facebook/dinov2-small",
    ],
)
def test_published_models_get_their_own_pixels_of_real_photographs(name, photos, real_data, capsys):
    check_preprocessing(config_of(capsys, photos, name), sorted(real_data.glob("photos/*.JPEG")))


def test_a_timm_model_becomes_a_detectors_backbone(capsys):
    source = objects.write("COCO", objects.scenes())
    config = config_of(capsys, source, small_timm())
    assert config["model"]["init_args"] == {"name": f"local-dir:{Path('model').absolute()}"}
    assert len(predictions(source / "train2017")) == len(objects.scenes())


def served():
    """The DataModule that the command line makes of the config."""
    parser = data_parser("inspect", "")
    return datamodule_from(parser, parser.parse_args(["--config=mine.yaml"]))


@pytest.mark.parametrize("name", SMALL_BATCHES)
def test_speech_gets_the_models_own_features_and_tokens(name, real_data, capsys):
    from transformers import AutoProcessor

    corpus = real_data / "speech-corpora/LibriSpeech/test-clean/1089"
    config_of(capsys, corpus, name)
    batch, own = served().batch("train", [0]), AutoProcessor.from_pretrained(name)
    file = next(corpus.glob(f"*/{Path(batch['name'][0]).stem}.flac"))
    sound, rate = soundfile.read(file, dtype="float32")
    assert own.tokenizer.decode(batch["tokens"][0], skip_special_tokens=True, group_tokens=False) == batch["text"][0]
    if "whisper" in name:
        theirs = own.feature_extractor(sound, sampling_rate=rate, return_tensors="pt")["input_features"]
        torch.testing.assert_close(batch["input"].mT, theirs, atol=1e-3, rtol=0)
    else:
        assert np.array_equal(batch["input"][0, :, 0], sound)
    (row,) = predictions(file, "--trainer.max_steps=1", "--trainer.limit_val_batches=0", *SMALL_BATCHES[name])
    assert spoken(row["text"]).split()[:2] == batch["text"][0].split()[:2]


def test_text_gets_the_models_own_tokens(capsys):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.save_pretrained("model")
    transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=4, n_layer=1, n_head=1, n_positions=96)
    ).save_pretrained("model")
    documents = [f"Document {number} tells of quails." for number in range(300)]
    config_of(capsys, texts.write_lines(Path("corpus.jsonl"), documents), "model")
    batch = served().processor()(documents[0])
    ids = tokenizer(documents[0]).input_ids
    assert batch["input_ids"].shape == (1, 96) and batch["input_ids"][0, : len(ids)].tolist() == ids
    assert predictions(texts.write_lines(Path("new.jsonl"), documents[:1]))[0]["prompt"] == documents[0]
    transformers.BertConfig().save_pretrained("encoder")
    assert main(["inspect", "corpus.jsonl", "--model=encoder"]) == 1
    assert "no causal language model" in capsys.readouterr().err


def test_what_cannot_be_fine_tuned_is_refused(photos, capsys):
    import transformers

    small_transformer("LevitImageProcessor", {"size": {"shortest_edge": 32}, "crop_size": 32})
    transformers.GPT2Config().save_pretrained("words")
    Path("empty").mkdir()
    for source, model, message in [
        (photos, "model", "cannot equal"),
        (photos, "words", "cannot classify those"),
        (photos, "empty", "Cannot load the model"),
        (photos, "resnet18.no_such_tag", "Invalid pretrained tag"),
        (photos / "ant", "resnet18", "has no classes"),
        (objects.write("COCO", objects.scenes()), "test_vit", "takes a timm backbone"),
        (shapes.write_modelnet(Path("shapes")), "resnet18", "knows no pretrained models"),
    ]:
        capsys.readouterr()
        assert main(["inspect", str(source), "--model", model]) == 1
        printed = capsys.readouterr()
        assert message in printed.err and not printed.out
