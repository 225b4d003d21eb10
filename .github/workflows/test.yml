name: Test

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: sudo apt-get update && sudo apt-get install -y nginx-light apache2-bin
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: servers
          create-args: -c conda-forge rclone
      - run: PATH="$PATH:$MAMBA_ROOT_PREFIX/envs/servers/bin" make test
        env:
          FEEDLINE_REQUIRE_SERVERS: 1
          FEEDLINE_REQUIRE_CUDA: 1 # the cuda tests must run, on the stand-in runtime
