name: Check

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          # The compiled llama.cpp, and the models that the tests convert
          path: |
            ~/.cache/localspec/wheels
            ~/.cache/huggingface/hub
          key: ${{ matrix.os }}-${{ hashFiles('requirements.lock') }}
      - if: runner.os == 'Linux'
        run: .ci/run
      - if: runner.os != 'Linux'
        run: python run.py check

  # With no GPU, this builds llama.cpp for Vulkan and runs on Mesa's software renderer.
  gpu:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/localspec/wheels
            ~/.cache/huggingface/hub
          key: gpu-${{ hashFiles('requirements.lock') }}
      - run: |
          sudo apt-get update
          sudo apt-get install --yes mesa-vulkan-drivers glslc libvulkan-dev spirv-headers
          conda create --yes --prefix ~/vulkan --override-channels --channel conda-forge libvulkan-headers
      - run: CPLUS_INCLUDE_PATH=~/vulkan/include python run.py check --gpu
