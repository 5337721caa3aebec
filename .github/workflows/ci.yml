name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: bash .ci/run

  two-gpus:
    # A pull request's code must never run on our own machine.
    if: github.event_name != 'pull_request'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: ./run_all.sh smoke --require-gpus 2
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: smoke-results
          path: outputs/smoke.xml
