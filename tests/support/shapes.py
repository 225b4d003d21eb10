"""Small sets of shapes, laid out as the published ones are."""

import h5py
import numpy as np
import trimesh

CLASSES = ["bed", "chair", "train"]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def box(number, kind="off"):
    """Its height tells it from the others."""
    return trimesh.creation.box((1, 1, 1 + number)).export(file_type=kind)


def write_modelnet(root, train=5, test=2):
    for label, name in enumerate(CLASSES):
        for number in range(train + test):
            split = "train" if number < train else "test"
            write(root / name / split / f"{name}_{number:04}.off", box(label).replace("OFF\n", "OFF"))
    write(root / "README.txt", "Not a shape.")
    return root


def clouds(count, points=40, seed=0):
    random = np.random.default_rng(seed)
    normals = random.normal(size=(count, points, 3))
    normals /= np.linalg.norm(normals, axis=2, keepdims=True)
    return random.uniform(-1, 1, (count, points, 3)).astype(np.float32), normals.astype(np.float32)


def write_hdf5(path, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, compression="gzip")
    return path


def write_hdf5_set(root):
    """15 training clouds in two files, and 6 for testing."""
    data, normals = clouds(21)
    labels = (np.arange(21) % 3).astype(np.uint8)[:, None]
    for name, rows in (("train0", slice(8)), ("train1", slice(8, 15)), ("test0", slice(15, 21))):
        write_hdf5(root / f"ply_data_{name}.h5", data=data[rows], label=labels[rows], normal=normals[rows])
    write(root / "shape_names.txt", "\n".join(CLASSES))
    write(root / "train_files.txt", "data/set/ply_data_train0.h5\r\ndata/set/ply_data_train1.h5\r\n")
    return root
