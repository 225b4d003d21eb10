"""`python tests/standin -m pytest -m cuda` runs Python with those arguments on a real GPU, or else on the stand-in.

Where neither can be had it says why and succeeds, unless FEEDLINE_REQUIRE_CUDA is set.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[0] = str(HERE.parent)

import torch  # noqa: E402

import standin  # noqa: E402

# torch's CUDA wheels bring the runtime's headers, and Triton's bring those that these include.
PACKAGES = Path(sysconfig.get_path("purelib"))
HEADERS = [PACKAGES / "nvidia/cu13/include", PACKAGES / "triton/backends/nvidia/include"]


def obstacle():
    if sys.platform != "linux":
        return "the stand-in needs Linux"
    if not (torch.version.cuda or "").startswith("13.") or not all(map(Path.is_dir, HEADERS)):
        return f"the stand-in needs torch's wheel for CUDA 13, and this is torch {torch.__version__}"
    return None if shutil.which("g++") else "the stand-in needs g++"


def built_library():
    digest = hashlib.sha256(b"".join((HERE / name).read_bytes() for name in ("model.h", "runtime.cpp")))
    library = HERE.parents[1] / "build" / f"standin-{digest.hexdigest()[:12]}" / "libcuda.so.1"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        draft = library.with_name(str(os.getpid()))
        options = ["-std=c++20", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
        subprocess.run(
            ["g++", *options, *(f"-I{each}" for each in HEADERS), HERE / "runtime.cpp", "-o", draft], check=True
        )
        draft.replace(library)
    return library


def main():
    if torch.cuda.is_available():
        print(f"Running on {torch.cuda.get_device_name()}.", flush=True)
    elif reason := obstacle():
        required = bool(os.environ.get("FEEDLINE_REQUIRE_CUDA"))
        print(f"The cuda tests {'cannot run' if required else 'are skipped'}: there is no GPU, and {reason}.")
        return int(required)
    else:
        print("Running on the stand-in CUDA runtime.", flush=True)
        os.environ["LD_PRELOAD"] = os.environ[standin.LIBRARY_VARIABLE] = str(built_library())
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
