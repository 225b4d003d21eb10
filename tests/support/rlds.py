"""RLDS sets as TensorFlow Datasets writes them. The protobuf library serialises their records."""

import json
import struct

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from support.pictures import write_files


def _example_class():
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    lists = {"Bytes": field.TYPE_BYTES, "Floats": field.TYPE_FLOAT, "Integers": field.TYPE_INT64}
    feature = file.message_type.add(name="Feature")
    for number, (name, kind) in enumerate(lists.items(), 1):
        file.message_type.add(name=name).field.add(name="value", number=1, type=kind, label=field.LABEL_REPEATED)
        feature.field.add(name=name.lower(), number=number, type_name=name)
    entry = file.message_type.add(name="Entry")
    entry.field.add(name="key", number=1, type=field.TYPE_STRING)
    entry.field.add(name="value", number=2, type_name="Feature")
    features = file.message_type.add(name="Features")
    features.field.add(name="feature", number=1, type_name="Entry", label=field.LABEL_REPEATED)
    file.message_type.add(name="Example").field.add(name="features", number=1, type_name="Features")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


Example = _example_class()


def example(values):
    """From {path: a list of bytes, or an array}."""
    message = Example()
    for path, value in values.items():
        feature = message.features.feature.add(key=path).value
        if isinstance(value, list):
            feature.bytes.value.extend(value)
        elif value.dtype.kind == "f":
            feature.floats.value.extend(value.ravel().tolist())
        else:
            feature.integers.value.extend(value.astype("i8").ravel().tolist())
    return message.SerializeToString()


def framed(content):
    def checked(part):
        checksum = google_crc32c.value(part)
        return part + struct.pack("<I", ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    return checked(struct.pack("<Q", len(content))) + checked(content)


def read_examples(path):
    """Each record of a shard, as {path: list}."""
    content, records = path.read_bytes(), []
    while content:
        [size] = struct.unpack_from("<Q", content)
        entries = Example.FromString(content[12 : 12 + size]).features.feature
        records.append({entry.key: list(entry.value.ListFields()[0][1].value) for entry in entries})
        content = content[16 + size :]
    return records


def tensor(dtype, *shape, encoding="none", **more):
    return {"tensor": {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype, "encoding": encoding, **more}}


def image(dtype, *shape):
    return {"image": {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype}}


def sequence(feature, length=-1):
    return {"sequence": {"feature": feature, "length": str(length)}}


def group(**features):
    return {"featuresDict": {"features": features}}


TEXT = {"text": {}}


def write_set(root, features, **splits):
    """Each split is a list of shards, and each shard a list of what `example` takes."""
    files, info = {}, {"name": "arm", "fileFormat": "tfrecord", "splits": []}
    for split, shards in splits.items():
        info["splits"].append({"name": split, "shardLengths": [str(len(shard)) for shard in shards]})
        for number, shard in enumerate(shards):
            name = f"arm-{split}.tfrecord-{number:05}-of-{len(shards):05}"
            files[name] = b"".join(framed(example(values)) for values in shard)
    files["dataset_info.json"] = json.dumps(info, indent=1).encode()
    files["features.json"] = json.dumps(features, indent=1).encode()
    write_files(root, files)
    return root
