name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
  oldest:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - run: TORCH=torch==2.11.0 ./run -m pytest --version # installs what the tests need
      - run: .venv/bin/pip install torch==2.11.0 tensordict==0.15.2 torchrl==0.15.0
      - run: ./run -m pytest
  # Both ends of the ranges in pyproject.toml.
  range:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        libraries:
          - tensordict==0.15.2 torch-geometric==2.6.0
          - tensordict==0.16.2 torch-geometric==2.8.1
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: ./run -m pytest --version # installs what the tests need
      - run: .venv/bin/pip install ${{ matrix.libraries }}
      # That example needs torchrl, which does not accept tensordict 0.16.
      - run: ./run -m pytest --deselect tests/test_examples.py::test_replay_buffer
