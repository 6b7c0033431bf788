name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.13
            3.11
      - name: Make room for torch's CUDA build, which is installed three times
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - run: bash .ci/run
